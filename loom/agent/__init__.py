"""Ready-made agents: the tool loop as a node or a graph."""

from loom.agent._errors import MaxIterationsError
from loom.agent._facts import fact_tools
from loom.agent._node import AgentNode, agent_node, build_agent
from loom.agent._scopes import ContextScope
from loom.agent._state import AgentState, approve, ask, deny

__all__ = [
    "AgentNode",
    "AgentState",
    "ContextScope",
    "MaxIterationsError",
    "agent_node",
    "approve",
    "ask",
    "build_agent",
    "deny",
    "fact_tools",
]

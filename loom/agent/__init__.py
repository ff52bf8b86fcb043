"""Ready-made agents: the tool loop as a node or a graph."""

from loom.agent.errors import MaxIterationsError
from loom.agent.node import AgentNode, agent_node, build_agent
from loom.agent.scopes import ContextScope
from loom.agent.state import AgentState, approve, ask, deny
from loom.agent.tools import fact_tools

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

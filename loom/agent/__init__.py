"""Ready-made agents: the tool loop as a node, a graph or a tool."""

from loom.agent._code_action import code_action
from loom.agent._errors import LimitError, MaxIterationsError, NoAnswerError, UnknownPriceError
from loom.agent._facts import fact_tools
from loom.agent._inner import InnerCalls
from loom.agent._node import AgentNode, agent_node, build_agent
from loom.agent._runner import CallPaused, CallRunner, CompositeTool
from loom.agent._scopes import ContextScope
from loom.agent._state import AgentState
from loom.agent._subagent import agent_tool
from loom.agent._updates import approve, ask, deny, redact
from loom.agent._usage import Limits

__all__ = [
    "AgentNode",
    "AgentState",
    "CallPaused",
    "CallRunner",
    "CompositeTool",
    "ContextScope",
    "InnerCalls",
    "LimitError",
    "Limits",
    "MaxIterationsError",
    "NoAnswerError",
    "UnknownPriceError",
    "agent_node",
    "agent_tool",
    "approve",
    "ask",
    "build_agent",
    "code_action",
    "deny",
    "fact_tools",
    "redact",
]

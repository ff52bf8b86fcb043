"""A generated company, its tools, and two simulated models that use them."""

import json
import random
import re
from collections.abc import Sequence
from statistics import mean

from loom.message import Assistant, Message, Text, ToolCall, ToolResult, User

QUESTION = "Which team has the highest average tenure?"

_random = random.Random(7)
TEAMS = {
    team: {f"{team[0]}{number}": _random.randint(1, 20) for number in range(10, 22)}
    for team in ("billing", "design", "logistics", "research", "support")
}
ANSWER = max(TEAMS, key=lambda team: mean(TEAMS[team].values()))


def list_teams() -> list[str]:
    """The names of all teams."""
    return list(TEAMS)


def list_members(team: str) -> list[str]:
    """The staff codes of a team's members."""
    return list(TEAMS[team])


def get_tenure(name: str) -> int:
    """Years that the employee with this staff code has worked here."""
    return {code: years for team in TEAMS.values() for code, years in team.items()}[name]


def known_results(window: Sequence[Message]) -> dict[tuple[str, str], list[str]]:
    """The words of each result in the window, by tool and argument: verbatim, or in a ledger."""
    known = {}
    calls: dict[str, ToolCall] = {}
    for message in window:
        if isinstance(message, Assistant):
            calls = {call.id: call for call in message.tool_calls}
        elif isinstance(message, ToolResult) and not message.is_error:
            call = calls[message.call_id]
            argument = "".join(map(str, call.args.values()))
            known[call.name, argument] = re.findall(r"\w+", message.text)
        elif isinstance(message, User):
            line = r'(\w+)\((?:\w+="(\w+)")?\) = (\d+|\[[^\]…]*\])'
            for name, argument, result in re.findall(line, message.text):
                known[name, argument] = re.findall(r"\w+", result)
    return known


def analyst(window: Sequence[Message]) -> Assistant:
    """Asks for the first thing that the window does not show, and answers when it shows all."""
    known = known_results(window)

    def fetch(name: str, /, **args: str) -> Assistant:
        aloud = (
            f"To compare the teams fairly I need complete figures for each of them. The next gap "
            f"is {name} for {json.dumps(args)}, so I will look that up before going on."
        )
        return Assistant([Text(aloud), ToolCall("call_0", name, args)])

    if ("list_teams", "") not in known:
        return fetch("list_teams")
    averages = {}
    for team in known["list_teams", ""]:
        if ("list_members", team) not in known:
            return fetch("list_members", team=team)
        for name in known["list_members", team]:
            if ("get_tenure", name) not in known:
                return fetch("get_tenure", name=name)
        averages[team] = mean(int(known["get_tenure", n][0]) for n in known["list_members", team])
    best = max(averages, key=lambda team: averages[team])
    return Assistant(f"{best} has the highest average tenure: {averages[best]:.1f} years.")


PROGRAM = """\
import asyncio

averages = {}
for team in await list_teams():
    years = await asyncio.gather(*[get_tenure(name) for name in await list_members(team)])
    averages[team] = sum(years) / len(years)
averages
"""


def programmer(window: Sequence[Message]) -> Assistant:
    """Sends a program that was written in advance, and answers from its result."""
    if not isinstance(window[-1], ToolResult):
        return Assistant([ToolCall("call_0", "run_code", {"code": PROGRAM})])
    averages = json.loads(window[-1].text)
    best = max(averages, key=lambda team: averages[team])
    return Assistant(f"{best} has the highest average tenure: {averages[best]:.1f} years.")

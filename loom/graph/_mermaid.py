"""A graph as a Mermaid flowchart."""

from collections.abc import Collection
from enum import Enum

from loom.graph._commands import END, START
from loom.graph._wiring import Edge, Wiring


def to_mermaid(wiring: Wiring, nested: Collection[str]) -> str:
    """Draw the edges. The `nested` nodes, which run others, get a double border."""
    ids = {START: START, END: END} | {name: f"n{index}" for name, index in wiring.order.items()}
    lines = [f'{START}(["START"])']
    for name in wiring.order:
        box = f"[{_quoted(name)}]"
        lines.append(ids[name] + (f"[{box}]" if name in nested else box))
    lines.append(f'{END}(["END"])')
    for source, edges in wiring.edges.items():
        for edge in edges:
            for key, target in edge.routes.items():
                lines.append(f"{ids[source]} {_arrow(edge, key)} {ids[target]}")
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def _arrow(edge: Edge, key: object) -> str:
    if edge.choose is None:
        return "-->"
    if edge.optional:
        name = getattr(edge.choose, "__name__", "<lambda>")
        return "-.->" if name == "<lambda>" else f"-.->|{_quoted(name)}|"
    return f"-.->|{_quoted(key.name if isinstance(key, Enum) else str(key))}|"


def _quoted(text: str) -> str:
    """Anything that Mermaid, Markdown or HTML could act on becomes a character code."""
    safe = "".join(c if c.isalnum() or c in " _-.," else f"#{ord(c)};" for c in text)
    return f'"{safe or " "}"'

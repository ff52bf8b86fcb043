"""The rule for thinking that is bound to what came before it.

Recent Claude models reject a thinking block once anything ahead of it has changed. So a block
carries a `prefix`, and `to_anthropic` sends it only where that still holds:

- a fingerprint of what was sent ahead of it, where Loom saw that;
- None where Loom did not. Such a block is sent until a window is cut ahead of it;
- `STALE` from then on.
"""

from attrs import evolve

from loom.message.blocks import Thinking
from loom.message.messages import Assistant, Message

STALE = "stale"


def after_changed_prefix(message: Message, *, trust_fingerprints: bool = False) -> Message:
    """`message`, equal as a value, as it stands in a window whose earlier part has changed."""
    if type(message) is not Assistant:
        return message
    content = None
    for index, block in enumerate(message.content):
        if type(block) is Thinking and not (trust_fingerprints and block.prefix):
            content = content or list(message.content)
            content[index] = evolve(block, prefix=STALE)
    return message if content is None else evolve(message, content=content)

"""Marking thinking that a provider would no longer accept.

Recent Claude models reject a thinking block once anything ahead of it has changed. So each
`Thinking` block has a `prefix`, which `to_anthropic` checks before sending it:

- A fingerprint of the request that the block answered. It is sent while that still matches.
- None, if Loom did not see that request. The block is sent on trust.
- `STALE`, once Loom has changed something ahead of the block. It is not sent.
"""

from attrs import evolve

from loom.message._messages import Assistant, Message, Thinking

__all__ = ["STALE", "after_changed_prefix"]

STALE = "stale"
"""The `prefix` of a thinking block that must not be sent to Claude again."""


def after_changed_prefix(message: Message, *, trust_fingerprints: bool = False) -> Message:
    """Mark the thinking in `message` as stale, because the window ahead of it has changed.

    The result is equal to `message`. With `trust_fingerprints`, a block that has a fingerprint is
    left for `to_anthropic` to check.
    """
    if type(message) is not Assistant:
        return message
    stale = {}
    for index, block in enumerate(message.content):
        if type(block) is Thinking and not (trust_fingerprints and block.prefix):
            stale[index] = evolve(block, prefix=STALE)
    if not stale:
        return message
    return evolve(message, content=[stale.get(i, block) for i, block in enumerate(message.content)])

"""Where the OpenAI Agents SDK adapter keeps what the other hosts keep in their own history."""

import json
from collections.abc import Sequence
from hashlib import sha256

from attrs import frozen

from loom.integrations._record import RECORD_KEY, Compaction, write_record
from loom.integrations._vectors import VECTORS_KEY
from loom.storage import Store

_EVERY_ITEM = 2**31 - 1


@frozen
class ThreadStore:
    """The compaction and the vectors of one history. None of them is indexed for search."""

    store: Store
    namespace: tuple[str, ...]

    @classmethod
    def of(cls, store: Store, namespace: Sequence[str], opening: object) -> "ThreadStore":
        """The place of the history that starts with `opening`, under its thread's namespace.

        An agent that is called as a tool has its caller's namespace, but another opening.
        """
        return cls(store, (*namespace, _short_hash(opening)))

    async def record(self) -> object:
        """The stored compaction, if there is one."""
        return await self.store.get(self.namespace, RECORD_KEY)

    async def replace_record(self, compaction: Compaction | None) -> None:
        """Store `compaction`, or with None remove the one that is stored."""
        if compaction is None:
            await self.store.delete(self.namespace, RECORD_KEY)
        else:
            await self.store.put(self.namespace, RECORD_KEY, write_record(compaction), text="")

    async def vectors(self) -> list[str]:
        """All the stored vectors."""
        namespace = (*self.namespace, VECTORS_KEY)
        batches = await self.store.search(namespace, type=list[str], limit=_EVERY_ITEM)
        return [vector for batch in batches for vector in batch.value]

    async def add_vectors(self, vectors: Sequence[str]) -> None:
        """Store these vectors beside the earlier ones."""
        namespace = (*self.namespace, VECTORS_KEY)
        await self.store.put(namespace, _short_hash(vectors), list(vectors), text="")


def _short_hash(value: object) -> str:
    return sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:16]

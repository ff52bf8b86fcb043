import copy
import pickle
import sys
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest

from loom.codec import Log


def test_two_extensions_of_one_log_do_not_see_each_other():
    base = Log([1])
    first, second = base.extended([2]), base + [3]  # noqa: RUF005
    assert (base, first, second) == ((1,), (1, 2), (1, 3))
    assert first.grew_from(base)
    assert not base.grew_from(first)
    assert not second.grew_from(first)


def test_a_log_reads_like_a_tuple_after_it_was_extended():
    log = Log("abc")
    log.extended("d")
    assert (log[-1], log[1:], log[::-1], list(log)) == ("c", ("b", "c"), tuple("cba"), list("abc"))
    assert hash(log) == hash(tuple("abc"))
    with pytest.raises(IndexError):
        log[3]


def test_a_pickle_or_a_copy_holds_nothing_of_a_longer_log():
    class Private:
        def __reduce__(self):
            raise AssertionError("an item of the longer log was copied")

    template = Log(["hello"])
    template.extended(["card 4111", Private()])
    assert b"4111" not in pickle.dumps(template)
    for again in (pickle.loads(pickle.dumps(template)), copy.deepcopy(template)):
        assert again == template
        assert again.extended(["mine"]) == ("hello", "mine")


def test_logs_share_a_lineage_only_while_one_starts_with_the_other():
    base = Log([1])
    first, second = base.extended([2]), base.extended([3])
    assert base.lineage is first.lineage is not second.lineage
    cache = weakref.WeakKeyDictionary({base.lineage: "index"})
    del base, first
    assert not cache


def test_threads_that_extend_one_log_each_get_their_own_items():
    bases, barrier = [Log([0]) for _ in range(300)], Barrier(2)

    def give_way(frame, event, arg):
        time.sleep(0)  # Lets the other thread run between any two lines.
        return give_way

    def extend_all(item):
        grown, tracer = [], sys.gettrace()
        for base in bases:
            barrier.wait()
            sys.settrace(give_way)
            grown.append(base.extended([item]))
            sys.settrace(tracer)
        return grown

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(extend_all, (1, 2))
    assert set(first) == {(0, 1)}
    assert set(second) == {(0, 2)}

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

"""The `loom_memory` that the first release's adapters stored is used, and goes on working."""

import pytest

from tests.released import programs
from tests.released.hosts import LangChain, PydanticAI, checks
from tests.released.stored import assert_sendable, read_json, text_of


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[LangChain, PydanticAI])
def open_host(request, caplog):
    async def open_host(name, summarizing=None):
        host = request.param(programs.memory(summarizing))
        await host.load(read_json(host.name)[name])
        return host

    yield open_host
    assert not [r for r in caplog.get_records("call") if r.name.startswith("loom")]


@pytest.mark.parametrize("name", ["plain", "compacted", "summarized", "backlog"])
async def test_a_stored_thread_goes_on_through_further_compactions(open_host, name):
    summarized = name in ("summarized", "backlog")
    host = await open_host(name, programs.summarizing_model() if summarized else None)
    before = (await host.dump())["messages"]
    recall = ("r1", "recall", {"query": "TR-4001"})
    await host.run("Now check the others.", [*checks(range(100, 120)), recall])
    for window in host.windows:
        assert_sendable(window)
        assert programs.SUMMARY in text_of(window) or not summarized
        assert programs.PIN in text_of(window) or isinstance(host, PydanticAI)  # It has no pins.
    assert "TR-4001" in host.windows[-1][-1].text
    after = (await host.dump())["messages"]
    assert len(after) == len(before) + 44

    reopened = type(host)(programs.memory())
    await reopened.load(await host.dump())
    await reopened.run("Thanks.", [])
    assert programs.SUMMARY in text_of(reopened.windows[0]) or not summarized


@pytest.mark.parametrize("name", ["summarized", "backlog"])
async def test_a_stored_summary_is_shown_with_no_model_to_write_it_again(open_host, name):
    host = await open_host(name)
    await host.run("Thanks.", [])
    assert programs.SUMMARY in text_of(host.windows[0])


async def test_a_missed_backlog_is_summarized_and_what_was_read_is_not_read_again(open_host):
    model = programs.summarizing_model()
    host = await open_host("backlog", model)
    await host.run("Now check the others.", checks(range(100, 120)))
    read = "\n".join(map(text_of, model.requests))
    assert programs.SUMMARY in read and "TR-4035" in read and "TR-4002" not in read


async def test_a_reference_recalls_the_same_message(open_host):
    host = await open_host("compacted")
    # LangChain's thread opens with a pin, so its messages are numbered one higher.
    reference = "m13" if isinstance(host, LangChain) else "m12"
    await host.run("Look back.", [("r1", "recall", {"query": reference})])
    assert "TR-4005" in host.windows[-1][-1].text

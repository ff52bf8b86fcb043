"""Every Python sample in the manual runs; those that need a key or a server only compile."""

import ast
import inspect
import re
import sys
import types

import anyio
import pytest

from tests.support import ROOT

MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *MANUAL]
SAMPLE = re.compile(r"^```python( no-run)?\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_SAMPLES = [page for page in PAGES if SAMPLE.search(page.read_text("utf-8"))]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("page", WITH_SAMPLES, ids=lambda page: page.name)
async def test_samples_run(page, tmp_path, monkeypatch, anyio_backend):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("sample")
    monkeypatch.setitem(sys.modules, "sample", module)
    for needs_service, source in SAMPLE.findall(page.read_text("utf-8")):
        code = compile(source, page.name, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        if needs_service:
            continue
        if code.co_flags & inspect.CO_COROUTINE:
            await eval(code, vars(module))
        else:  # It may start an event loop of its own.
            await anyio.to_thread.run_sync(eval, code, vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([\w./-]+)[#)]", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [page.name for page in MANUAL if f"](docs/{page.name})" not in readme] == []

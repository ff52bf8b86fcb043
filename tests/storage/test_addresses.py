import socket
import traceback

import pytest

from loom.errors import ConfigError, LoomError
from loom.storage import Postgres, SQLite, open_database

SECRET = "hunter" + "2"  # In pieces, since a traceback quotes source lines.


@pytest.mark.parametrize(
    "address",
    ["postgres://h/d", "host=h dbname=d", " dbname = d", "service=app", "user=u host=h.db"],
)
def test_a_servers_address_never_names_a_file(address):
    assert isinstance(open_database(address), Postgres)
    with pytest.raises(ConfigError, match="use Postgres"):
        SQLite(address)


@pytest.mark.parametrize("path", ["app.db", ":memory:", "postgres.db", "user=7/app.db", "a=b"])
def test_a_path_names_a_file(path):
    assert isinstance(open_database(path), SQLite)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(
    "form",
    [
        "postgresql://user:{secret}@127.0.0.1:{port}/d",
        "postgresql://user:{secret}%zz@127.0.0.1:{port}/d",
        "postgresql://user:a@{secret}@127.0.0.1:{port}",
        "postgresql://user:{secret}/a@127.0.0.1:{port}",
        "postgresql:/user:{secret}@127.0.0.1:{port}",
        "postgresql+psycopg://user:{secret}@127.0.0.1:{port}",
        "host=127.0.0.1 port={port} password={secret}",
        "host=127.0.0.1 port={port} password=two {secret}",
        "host=127.0.0.1 port={port} password='{secret}",
        "port={port} host=127.0.0.1,password={secret}",
        "Host=127.0.0.1;Port={port};Password={secret}",
    ],
)
async def test_no_error_repr_or_file_shows_the_password(
    form, tmp_path, monkeypatch, caplog, anyio_backend
):
    monkeypatch.chdir(tmp_path)
    shown = []
    with socket.socket() as refusing, pytest.raises(LoomError) as caught:
        refusing.bind(("127.0.0.1", 0))
        db = open_database(form.format(secret=SECRET, port=refusing.getsockname()[1]))
        shown.append(repr(db))
        await db.__aenter__()
    shown += [*traceback.format_exception(caught.value), repr(caught.value.__context__)]
    assert SECRET not in "".join(shown) + caplog.text
    assert list(tmp_path.iterdir()) == []

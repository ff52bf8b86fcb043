"""Where an MCP server is. Arguments, headers and URLs can hold keys, so no repr shows them."""

import os
import re
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from attrs import field, frozen

from loom.errors import ConfigError


@frozen
class StdioServer:
    """A program to start. It inherits a few variables such as PATH and HOME, plus `env`."""

    command: str | os.PathLike[str]
    args: Sequence[str | os.PathLike[str]] = field(default=(), repr=False, hash=False)
    env: Mapping[str, str] = field(factory=dict, kw_only=True, repr=False, hash=False)
    cwd: str | os.PathLike[str] | None = field(default=None, kw_only=True)
    prefix: str = field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if isinstance(self.args, str):
            raise ConfigError('args must be a list, as in StdioServer("python", ["server.py"]).')


@frozen(repr=False)
class HttpServer:
    """A Streamable HTTP endpoint."""

    url: str
    headers: Mapping[str, str] = field(factory=dict, kw_only=True, hash=False)
    prefix: str = field(default="", kw_only=True)

    def __attrs_post_init__(self) -> None:
        if not re.match(r"https?://[^/\s]", self.url, re.IGNORECASE):
            raise ConfigError("An MCP server's url must start with http:// or https:// and a host.")
        for name, value in self.headers.items():
            # The HTTP library's own complaint would quote the value.
            if not (value.isascii() and value.isprintable() and value == value.strip()):
                raise ConfigError(
                    f"The header {name} must be printable ASCII with no space or newline around it."
                )

    def __repr__(self) -> str:
        parts = urlsplit(self.url)
        return f"HttpServer('{parts.scheme}://{parts.netloc.rpartition('@')[2]}')"

"""pip's index settings, in the forms that uv reads. uv ignores pip.conf and the PIP_ variables.

The files are read here, in pip's order, since an environment need not have pip.
"""

from __future__ import annotations

import configparser
import os
import sys
from collections.abc import Iterator

from replaysvc.errors import ReplayError

_LIST_OPTIONS = ("index-url", "extra-index-url", "find-links")
_UV_VARIABLES = {
    "trusted-host": ["UV_INSECURE_HOST"],
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
}


class PipSettings:
    def __init__(self) -> None:
        parser = configparser.RawConfigParser()
        try:
            parser.read(map(os.path.expanduser, _config_files()), encoding="utf-8-sig")
        except (configparser.Error, UnicodeError) as error:
            raise ReplayError(f"cannot read pip's settings: {error}") from None
        entries = [
            *(entry for s in ("global", "install") if s in parser for entry in parser.items(s)),
            *((name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")),
        ]
        self._values = {
            name.lower().replace("_", "-").removeprefix("--"): value.split()
            for name, value in entries
            if value
        }

    def as_requirement_lines(self) -> str:
        """Options for a requirements file. uv lets its own settings override those."""
        lines = [
            f"--{option} {os.path.expanduser(value)}\n"
            for option in _LIST_OPTIONS
            for value in self._values.get(option, ())
        ]
        no_index = "".join(self._values.get("no-index", ())).lower()
        if configparser.RawConfigParser.BOOLEAN_STATES.get(no_index):
            lines.append("--no-index\n")
        return "".join(lines)

    def as_variables(self) -> dict[str, str]:
        return {
            variable: os.path.expanduser(" ".join(self._values[option]))
            for option, variables in _UV_VARIABLES.items()
            if option in self._values
            for variable in variables
        }


def _config_files() -> Iterator[str]:
    """Later files override earlier ones."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return
    for folder in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep):
        yield f"{folder}/pip/pip.conf"
    yield "/etc/pip.conf"
    if not os.path.exists(named):
        yield "~/.pip/pip.conf"
        yield f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/pip/pip.conf"
    yield f"{sys.prefix}/pip.conf"
    yield named

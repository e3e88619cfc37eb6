"""Where the user's uv and pip get packages from, and how they connect, in the forms that uv reads.

uv gets nothing else of their settings: a project's constraints or cut-off date would rule out the
engine's wheels. pip's files are read here, since an environment need not have pip.

From uv.toml, [tool.uv] and UV_ variables come indexes, credentials, TLS, proxies and Python's
download. From pip.conf and PIP_ variables come index-url, extra-index-url, find-links, no-index,
trusted-host, cert, client-cert and proxy. The authorities are uv's, those in pip's cert,
REQUESTS_CA_BUNDLE or CURL_CA_BUNDLE, and the system's.
"""

from __future__ import annotations

import configparser
import contextlib
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from replaysvc.errors import ReplayError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

# An entry of uv's `index`. An empty one is uv's default, PyPI.
Index: TypeAlias = dict[str, Any]

_UV_KEYS = re.compile(
    "allow-insecure-host|keyring-provider|native-tls|system-certs|offline|.*-proxy"
    "|python-install-mirror|python-downloads"
)
_UV_VARIABLES = re.compile(
    "UV_(INSECURE_HOST|KEYRING_PROVIDER|NATIVE_TLS|SYSTEM_CERTS|OFFLINE|HTTP_.*|CREDENTIALS_DIR"
    "|INDEX_.*_(USERNAME|PASSWORD)|.*_MIRROR|.*_(MIRROR|ENDPOINT)_URL|PYTHON_DOWNLOADS.*)"
)
_FROM_PIP = {
    "UV_INSECURE_HOST": "trusted-host",
    "SSL_CLIENT_CERT": "client-cert",
    "HTTP_PROXY": "proxy",
    "HTTPS_PROXY": "proxy",
}


class IndexSettings:
    def __init__(self) -> None:
        self._pip, self._uv = _pip_settings(), list(_uv_settings())

    def indexes(self) -> list[Index]:
        """The indexes in the order to try them: folders of wheels, main ones, and extra ones."""
        pip = {key: value.split() for key, value in self._pip.items()}
        links: list[Index] = []
        main: list[Index] = []
        extra: list[Index] = []
        for folder, table in [*self._uv, (Path(), pip)]:
            for key, group in (
                ("find-links", links),
                ("index-url", main),
                ("extra-index-url", extra),
            ):
                urls = [table[key]] if isinstance(table.get(key), str) else table.get(key, ())
                group += (_index(url, folder, is_flat=group is links) for url in urls)
            for entry in table.get("index", ()) if table is not pip else ():
                if entry.get("default") or not entry.get("explicit"):
                    group = main if entry.get("default") else extra
                    group.append(entry | _index(entry.get("url", ""), folder))
        if _is_on(self._pip.get("no-index")) or any(table.get("no-index") for _, table in self._uv):
            return links
        return [*links, *main, *extra, *([] if main else [{}])]

    def uv_toml(self, index: Index) -> str:
        """The settings for getting packages from this index alone."""
        tables = (table for _, table in reversed(self._uv))
        kept = {k: value for table in tables for k, value in table.items() if _UV_KEYS.fullmatch(k)}
        entry = {
            key: index[key] for key in ("name", "url", "format", "authenticate") if key in index
        }
        return _toml(kept) + (f"[[index]]\ndefault = true\n{_toml(entry)}" if entry else "")

    def environments(self) -> list[dict[str, str]]:
        """An environment for uv with each set of TLS authorities: uv's, pip's and the system's."""
        own = {k: v for k, v in os.environ.items() if k[:3] != "UV_" or _UV_VARIABLES.fullmatch(k)}
        own |= {k: os.path.expanduser(self._pip[v]) for k, v in _FROM_PIP.items() if v in self._pip}
        system = {k: v for k, v in own.items() if k not in ("SSL_CERT_FILE", "SSL_CERT_DIR")}
        system |= {"UV_SYSTEM_CERTS": "true", "UV_NATIVE_TLS": "true"}  # its new and old names
        named = self._pip.get("cert"), own.get("REQUESTS_CA_BUNDLE"), own.get("CURL_CA_BUNDLE")
        pips = (
            system | {"SSL_CERT_DIR" if os.path.isdir(path) else "SSL_CERT_FILE": path}
            for path in map(os.path.expanduser, filter(None, named))
        )
        return [own, *pips, system]


def _index(text: str, folder: Path, is_flat: bool = False) -> Index:
    """An index from a URL, `name=URL`, or a path that may be relative to the folder."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", text)
    index, url = ({"name": named[1]}, named[2]) if named else ({}, text)
    index["url"] = url if "://" in url else (folder / os.path.expanduser(url)).absolute().as_uri()
    return index | ({"format": "flat"} if is_flat else {})


def _toml(table: Mapping[Any, Any]) -> str:
    return "".join(f"{k} = {json.dumps(value, ensure_ascii=False)}\n" for k, value in table.items())


def _uv_settings() -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields each TOML table of settings with its file's folder. Earlier ones take priority."""

    def variables(*names: str) -> list[str]:
        return " ".join(os.environ.get(name, "") for name in names).split()

    yield (
        Path(),
        {
            "index-url": variables("UV_DEFAULT_INDEX", "UV_INDEX_URL"),
            "extra-index-url": variables("UV_INDEX", "UV_EXTRA_INDEX_URL"),
            "find-links": list(filter(None, os.environ.get("UV_FIND_LINKS", "").split(","))),
        },
    )
    for path in _uv_files():
        with contextlib.suppress(OSError, ValueError):  # pip works beside a file that is broken
            table = tomllib.loads(path.read_text("utf-8-sig"))
            table = table.get("tool", {}).get("uv", {}) if path.name == "pyproject.toml" else table
            yield path.parent, table | table.get("pip", {})


def _uv_files() -> list[Path]:
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [Path(named)]
    if _is_on(os.environ.get("UV_NO_CONFIG")):
        return []
    projects = (Path.cwd(), *Path.cwd().parents)
    return [
        *(folder / name for folder in projects for name in ("uv.toml", "pyproject.toml")),
        *(Path(folder, "uv/uv.toml") for folder in (_user_folder(), *_system_folders(), "/etc")),
    ]


def _pip_settings() -> dict[str, str]:
    parser = configparser.RawConfigParser()
    try:
        parser.read(map(os.path.expanduser, _pip_files()), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError) as error:
        raise ReplayError(f"cannot read pip's settings: {error}") from None
    entries = [
        *(entry for s in ("global", "install") if s in parser for entry in parser.items(s)),
        *((name[4:], value) for name, value in os.environ.items() if name.startswith("PIP_")),
    ]
    return {
        name.lower().replace("_", "-").removeprefix("--"): " ".join(value.split())
        for name, value in entries
        if value
    }


def _pip_files() -> Iterator[str]:
    """The paths of pip's settings. Later files override earlier ones."""
    named = os.environ.get("PIP_CONFIG_FILE", "")
    if named == os.devnull:
        return
    for folder in _system_folders():
        yield f"{folder}/pip/pip.conf"
    yield "/etc/pip.conf"
    if not os.path.exists(named):
        yield "~/.pip/pip.conf"
        yield f"{_user_folder()}/pip/pip.conf"
    yield f"{sys.prefix}/pip.conf"
    yield named


def _is_on(value: str | None) -> bool:
    return configparser.RawConfigParser.BOOLEAN_STATES.get((value or "").lower(), False)


def _user_folder() -> str:
    return os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _system_folders() -> list[str]:
    return (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)

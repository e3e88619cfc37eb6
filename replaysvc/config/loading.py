"""Reading and writing replay.yaml."""

from __future__ import annotations

import logging
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import tree

from replaysvc.config import limits
from replaysvc.config.model import Config
from replaysvc.errors import SpecError
from replaysvc.specs.messages import Fault, FieldError, listed
from replaysvc.specs.nests import Leaf, Path

if TYPE_CHECKING:
    from replaysvc.config.yaml_text import Node

ConfigSource: TypeAlias = Config | Mapping[str, Any] | str | os.PathLike[str]

# Top-level keys that only hold anchors, as in a Compose file.
ANCHOR_PREFIX = "x-"
_FIELD_PART = re.compile(r"(\w+)|\['(.*?)'\]|\[(\d+)\]")


class FileMistake(NamedTuple):
    file: str
    line: int | None
    message: str

    def __str__(self) -> str:
        file = self.file if self.file.isprintable() else repr(self.file)
        return f"{file}:{self.line}: {self.message}" if self.line else f"{file}: {self.message}"


class FileError(SpecError):
    """A replay.yaml that cannot be used, with every mistake found in it."""

    def __init__(self, mistakes: list[FileMistake]) -> None:
        super().__init__(mistakes)
        self.mistakes = mistakes

    def __str__(self) -> str:
        return listed(self.mistakes)


class LoadedFile(NamedTuple):
    """A configuration, and its document, which knows the line of each setting."""

    config: Config
    document: Node
    warnings: list[FileMistake]
    text: str

    def line_of(self, table: str, field: str) -> int:
        """The line that declares a field such as `observation['pixels']`, or else its table."""
        path: Path = tuple(
            int(index) if index else name or key for name, key, index in _FIELD_PART.findall(field)
        )
        path = ("observation", *path[1:]) if path[:1] == ("next_observation",) else path
        own = self.document.children["tables"].children[table]
        environment = own.children.get("environment") or self.document.children.get("environment")
        for scope in (own, environment, self.document):
            if path and scope and path[0] in scope.children:
                return scope.line_of(path)
        return own.line


def load(path: str | os.PathLike[str]) -> Config:
    """Reads a replay.yaml. Raises SpecError with the file, line and likely fix of each mistake."""
    loaded = load_file(path)
    for warning in loaded.warnings:
        logging.getLogger("replaysvc").warning("%s", warning)
    return loaded.config


def config_from(source: ConfigSource) -> Config:
    """Takes a Config, the path of a replay.yaml, or what one holds."""
    if isinstance(source, str | os.PathLike):
        return load(source)
    config = Config.model_validate(source)
    mistakes, warnings = _unreadable_leaves(config)
    if mistakes and config is not source:
        raise FieldError.of(mistakes)
    for warning in mistakes + warnings:
        logging.getLogger("replaysvc").warning("%s", warning)
    return config


def load_file(path: str | os.PathLike[str]) -> LoadedFile:
    from replaysvc.config import yaml_text

    file = os.fspath(path)
    try:
        text = yaml_text.decode(_read(file))
        document, mistakes, warnings = yaml_text.parse(text)
    except yaml_text.UnreadableYaml as error:
        raise FileError([FileMistake(file, *error.mistake)]) from None
    try:
        config = Config.model_validate(_settings(document.value))
        faults, doubts = _unreadable_leaves(config)
    except FieldError as error:
        faults, doubts = error.faults, []
    mistakes += [yaml_text.Mistake(document.line_of(x.path), str(x)) for x in faults]
    warnings += [yaml_text.Mistake(document.line_of(x.path), str(x)) for x in doubts]
    if mistakes:
        raise FileError([FileMistake(file, *mistake) for mistake in sorted(mistakes)])
    return LoadedFile(config, document, [FileMistake(file, *warning) for warning in warnings], text)


def dump(config: Config) -> str:
    """Readable YAML that loads back as an equal configuration."""
    from replaysvc.config import yaml_text

    document = config.to_document()
    inherited = {"environment": document.get("environment"), "extras": document.get("extras", [])}
    for table in document["tables"].values():
        for key, value in inherited.items():
            # By repr, since the order of a named tuple's fields counts.
            if key in table and repr(table[key]) == repr(value):
                del table[key]
    return yaml_text.write(document)


def _unreadable_leaves(config: Config) -> tuple[list[Fault], list[Fault]]:
    """Leaves that our clients cannot use: lists with no `max_length`, and then any others.

    `Config` itself admits both, since stock Reverb's tables and older checkpoints may have them.
    """
    lists, others = [], []
    for name, table in config.tables.items():
        for path, leaf in tree.flatten_with_path(table.signature):
            if isinstance(leaf, Leaf) and None in leaf.encoded.shape[1:]:
                path = ("tables", name, "signature", *path)
                if leaf.shape.count(None) == 1:
                    lists.append(Fault(path, f"{leaf} needs a `max_length`, such as 4096"))
                else:
                    others.append(Fault(path, f"only stock Reverb can write or read {leaf}"))
    return lists, others


def _read(file: str) -> bytes:
    try:
        with open(file, "rb") as stream:
            content = stream.read(limits.MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FileError([FileMistake(file, None, f"cannot be read: {error.strerror}")]) from None
    if len(content) > limits.MAX_FILE_BYTES:
        raise FileError([FileMistake(file, None, "is over the limit of 1 MiB for a replay.yaml")])
    return content


def _settings(document: Any) -> Any:
    if not isinstance(document, dict):
        raise FieldError("a replay.yaml is a mapping with the keys `environment` and `tables`")
    return {key: value for key, value in document.items() if not key.startswith(ANCHOR_PREFIX)}

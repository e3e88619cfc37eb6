"""YAML text as plain data, with the line of every value.

PyYAML parses. The values are built here, because its loaders let a repeated key win in silence,
read `1e6` as text and `010` as 8, and expand aliases without bound.
"""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from replaysvc.config.limits import MAX_DOCUMENT_DEPTH, MAX_DOCUMENT_VALUES
from replaysvc.specs.messages import shown
from replaysvc.specs.nests import Path

_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,99}")
_HEXADECIMAL = re.compile(r"0x[0-9a-fA-F]{1,32}")
_REAL = re.compile(r"[-+]?([0-9]+(_[0-9]+)*(\.([0-9]+(_[0-9]+)*)?)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NOT_FINITE = re.compile(r"[-+]?\.inf|\.nan", re.IGNORECASE)
_TEXT_TAG = "tag:yaml.org,2002:str"
_STANDARD_TAG = re.compile(r"tag:yaml\.org,2002:(str|int|float|bool|null|seq|map)")
_MERGE_KEY = "<<"
_READ_AS_SPACE = {"\t": "tab", "\N{NO-BREAK SPACE}": "no-break space"}


class Mistake(NamedTuple):
    line: int
    message: str


class UnreadableYaml(Exception):
    """A mistake that nothing can be read past."""

    def __init__(self, line: int, message: str) -> None:
        super().__init__(line, message)
        self.mistake = Mistake(line, message)


class Node(NamedTuple):
    """A value, with the line of its key or of its start."""

    value: Any
    line: int
    children: dict[str | int, Node]
    # The count of values and the levels of nesting, with aliases expanded.
    size: int = 1
    depth: int = 0

    def line_of(self, path: Path) -> int:
        """The line of the value at `path`, or of the nearest one above it."""
        if path and path[0] in self.children:
            return self.children[path[0]].line_of(path[1:])
        return self.line


def decode(content: bytes) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UnreadableYaml(line, "this is not UTF-8 text: save the file as UTF-8") from None


def parse(typed: str) -> tuple[Node, list[Mistake], list[Mistake]]:
    """The document, the mistakes that did not stop the reading, and warnings."""
    text = "".join(map(_with_plain_spaces, typed.splitlines(keepends=True)))
    builder = _Builder(yaml.parse(text, Loader=yaml.SafeLoader), typed)
    try:
        return builder.document(), builder.mistakes, builder.warnings
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, text) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UnreadableYaml(line, f"remove the control character {error.character:#04x}") from None


def _with_plain_spaces(line: str) -> str:
    """Turns no-break spaces, and tabs that do not indent, into plain spaces.

    Quoted names change too. A name cannot hold either character, and refusing one would lock a
    file out of the checkpoints that were saved under the name with a space.
    """
    line = line.replace("\N{NO-BREAK SPACE}", " ")
    content = line.lstrip(" \t")
    if not content.strip() or content.startswith("#"):
        return line.replace("\t", " ")
    return line.removesuffix(content) + content.replace("\t", " ")


def _syntax_mistake(error: yaml.MarkedYAMLError, text: str) -> UnreadableYaml:
    mark, context = error.problem_mark, error.context or ""
    if mark is None:
        return UnreadableYaml(1, f"not valid YAML: {error.problem}")
    if text[mark.index : mark.index + 1] == "\t":
        fix = "use spaces in place of the tab"
    elif text.startswith("```", mark.index):
        fix = "remove the Markdown fence"
    elif error.context_mark and re.search("flow (mapping|sequence)|quoted|simple key", context):
        mark = error.context_mark
        if "simple key" in context:
            fix = "write a colon and a space after the key"
        else:
            fix = "check the commas, and close the bracket or quote that opens here"
    else:
        fix = "check the indentation, and the colons on this line and the one above"
    return UnreadableYaml(mark.line + 1, f"not valid YAML ({error.problem}): {fix}")


def write(document: Any) -> str:
    """YAML that `parse` reads back equal, with a short leaf or a list of numbers on one line."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_data(self, data: Any) -> yaml.Node:
        node = super().represent_data(data)
        if isinstance(node, yaml.CollectionNode):
            node.flow_style = not (_holds_mapping(data) or _lists_bounds(data))
        elif isinstance(node, yaml.ScalarNode) and isinstance(data, str):
            node.style = None if _scalar_value(data) == data != _MERGE_KEY else '"'
        return node


def _lists_bounds(data: Any) -> bool:
    """Whether it is a leaf with a bound for each element, which is too long for one line."""
    bounds = (data.get("minimum"), data.get("maximum")) if isinstance(data, dict) else ()
    return any(isinstance(bound, list) for bound in bounds)


def _holds_mapping(data: Any) -> bool:
    parts = data.values() if isinstance(data, dict) else data
    return any(isinstance(x, dict) or (isinstance(x, list) and _holds_mapping(x)) for x in parts)


def _scalar_value(text: str) -> Any:
    """What an unquoted scalar stands for."""
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    if _HEXADECIMAL.fullmatch(text):
        return int(text, 16)
    if _REAL.fullmatch(text):
        return float(text)
    if _NOT_FINITE.fullmatch(text):
        return float(text.replace(".", ""))
    return _WORDS.get(text.lower(), text)


class _Builder:
    def __init__(self, events: Iterator[Any], typed: str) -> None:
        self._events = events
        self._typed = typed
        self._anchors: dict[str, Node] = {}
        self._values = 0
        self.mistakes: list[Mistake] = []
        self.warnings: list[Mistake] = []

    def document(self) -> Node:
        root = Node(None, 1, {})
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                node = self._node(next(self._events), 0)
                if root.value is None:
                    root = node
                elif node.value is not None:
                    message = "a second document starts here: remove the '---' and join the two"
                    raise UnreadableYaml(_line(event), message)
        return root

    def _node(self, event: Any, depth: int) -> Node:
        line = _line(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                message = f"*{event.anchor} needs a whole value marked &{event.anchor} above it"
                raise UnreadableYaml(line, message)
            node = self._anchors[str(event.anchor)]
            self._count(line, node.size, depth + node.depth)
            return node
        if event.tag and not _STANDARD_TAG.fullmatch(event.tag):
            raise UnreadableYaml(line, f"remove the tag {event.tag!r}: only plain YAML is read")
        before = self._values
        self._count(line, 1, depth)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.tag == _TEXT_TAG or (event.style and not event.tag)
            value, children = event.value if is_text else _scalar_value(event.value), {}
            if is_text:
                self._warn_of_changed_spaces(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            children = self._elements(depth + 1)
            value = [child.value for child in children.values()]
        else:
            children = self._entries(depth + 1)
            value = {key: child.value for key, child in children.items()}
        height = max((child.depth + 1 for child in children.values()), default=0)
        node = Node(value, line, children, self._values - before, height)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _elements(self, depth: int) -> dict[str | int, Node]:
        return dict(enumerate(self._node(event, depth) for event in self._until_end()))

    def _entries(self, depth: int) -> dict[str | int, Node]:
        own: dict[str | int, Node] = {}
        merged: dict[str | int, Node] = {}
        for event in self._until_end():
            line = _line(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise UnreadableYaml(line, "a key must be plain text")
            self._warn_of_changed_spaces(event)
            key, child = event.value, self._node(next(self._events), depth)
            if key == _MERGE_KEY and not event.style:
                sources = child.children.values() if isinstance(child.value, list) else [child]
                for source in sources:
                    if not isinstance(source.value, dict):
                        raise UnreadableYaml(line, "'<<' takes a mapping, such as *defaults")
                    merged |= {k: v for k, v in source.children.items() if k not in merged}
            elif key in own:
                message = f"{key!r} is already given on line {own[key].line}: remove or rename one"
                self.mistakes.append(Mistake(line, message))
            else:
                own[key] = child._replace(line=line)
        return merged | own

    def _warn_of_changed_spaces(self, scalar: Any) -> None:
        typed = self._typed[scalar.start_mark.index : scalar.end_mark.index]
        for character, name in _READ_AS_SPACE.items():
            if character in typed and " " in scalar.value:
                message = f"a {name} is read as a space, which gives {shown(scalar.value)}"
                self.warnings.append(Mistake(_line(scalar), f"{message}: type a space"))

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, line: int, values: int, depth: int) -> None:
        self._values += values
        if depth > MAX_DOCUMENT_DEPTH:
            message = f"nested more than {MAX_DOCUMENT_DEPTH} levels deep: flatten it"
            raise UnreadableYaml(line, message)
        if self._values > MAX_DOCUMENT_VALUES:
            message = f"more than {MAX_DOCUMENT_VALUES:,} values, with aliases expanded: use fewer"
            raise UnreadableYaml(line, message)


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1

"""YAML and JSON, in and out: with line numbers, within limits, and without running any code."""

import codecs
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from mappo.config.scalars import NULLS, Bare, natural
from mappo.errors import UsageError

MAX_BYTES = 256 * 1024
MAX_VALUES = 10_000
MAX_DEPTH = 20

_TAG = "tag:yaml.org,2002:"
_TUPLE = _TAG + "python/tuple"
_BARE_TAGS = {_TAG + name for name in ("int", "float", "bool", "null")}
_TAGS = {None, _TUPLE, _TAG + "str", _TAG + "seq", _TAG + "map", *_BARE_TAGS}


class LinedDict(dict[str, Any]):
    """A mapping that knows the line of each key."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: dict[str, int] = {}


def read_file(path: Path) -> Any:
    """The file as Blocks, lists, `Bare` text and quoted text."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise UsageError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config.")
    text = re.sub(r"\r+\n?", "\n", _decode(data, path))
    # Text copied from a web page has no-break spaces in its indentation and after its colons.
    text = re.sub(r"(?m)^[ \xa0]*([\w.-]+:[ \xa0]*)?", lambda m: m[0].replace("\xa0", " "), text)
    if path.suffix.lower() == ".json":
        text = text.replace("\t", " ")  # JSON allows tabs between values, and YAML does not
    return _Reader(text, str(path), numbered=True).document()


def read_value(text: str, key: str) -> Any:
    """A list or a mapping from the command line."""
    if len(text) > MAX_BYTES:
        raise UsageError(f"{key}: the value is longer than {MAX_BYTES // 1024} KiB, the limit.")
    return _Reader(text, key, numbered=False).document()


def write(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Writer, sort_keys=False, allow_unicode=True, width=MAX_BYTES)


def _decode(data: bytes, path: Path) -> str:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encoding = "utf-32"
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif 0 in data[:2]:  # UTF-16 with no mark: half of an ASCII character's bytes are zero
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    else:
        encoding = "utf-8"
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8."
        ) from None


class _Reader:
    """Builds values from the parser's events, so that it can stop as soon as a limit is passed."""

    def __init__(self, text: str, name: str, numbered: bool) -> None:
        self._text, self._name, self._numbered = text, name, numbered
        self._events = yaml.parse(text, yaml.SafeLoader)
        self._anchors: dict[str, Any] = {}
        self._line = 1
        self._values = self._characters = 0

    def document(self) -> Any:
        try:
            self._next()
            if isinstance(self._next(), yaml.StreamEndEvent):
                return None
            value = self._value(self._next(), depth=0)
            for event in self._events:
                empty = isinstance(event, yaml.ScalarEvent) and not event.value
                if isinstance(event, yaml.NodeEvent) and not empty:
                    self._refuse("a second document starts here. Remove the `---`.", _line(event))
            return value
        except yaml.MarkedYAMLError as error:
            self._refuse_syntax(error)
        except yaml.reader.ReaderError as error:
            line = self._text.count("\n", 0, error.position) + 1
            self._refuse(f"the character U+{error.character:04X} is not allowed. Remove it.", line)
        except (ValueError, OverflowError) as error:
            if isinstance(error, UsageError):
                raise
            self._refuse("a backslash escape is not valid. Use single quotes.")

    def _next(self) -> Any:
        event = next(self._events)
        self._line = _line(event)
        return event

    def _value(self, event: Any, depth: int) -> Any:
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(
                    f"*{event.anchor} is read as an alias, but no &{event.anchor} is complete "
                    "before it. If it is a glob, put it in quotes."
                )
            self._count_again(self._anchors[event.anchor], depth)
            return self._anchors[event.anchor]
        if event.tag not in _TAGS:
            self._refuse(f"the tag {event.tag.replace(_TAG, '!!')} is not read. Give plain values.")
        self._count(getattr(event, "value", ""), depth)
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            bare = event.tag in _BARE_TAGS or (event.tag is None and event.style is None)
            # JSON writes an emoji as two escapes, which the round trip through UTF-16 joins.
            text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            value = Bare(text) if bare else text
        elif isinstance(event, yaml.SequenceStartEvent):
            items = []
            while not isinstance(item := self._next(), yaml.SequenceEndEvent):
                items.append(self._value(item, depth + 1))
            value = tuple(items) if event.tag == _TUPLE else items
        else:
            value = self._block(depth)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _block(self, depth: int) -> LinedDict:
        block, merged = LinedDict(), []
        while not isinstance(event := self._next(), yaml.MappingEndEvent):
            line, key = self._line, self._value(event, depth + 1)
            if not isinstance(key, str):
                self._refuse("a key must be text, not a list or a mapping.", line)
            if key in block:
                first = f", first on line {block.lines[key]}" if self._numbered else ""
                self._refuse(f"{key} is given twice{first}. Keep one.", line)
            value = self._value(self._next(), depth + 1)
            if isinstance(key, Bare) and key == "<<":
                merged += value if isinstance(value, list) else [value]
                if not all(isinstance(other, LinedDict) for other in merged):
                    self._refuse("<< merges mappings only.", line)
            else:
                block[key], block.lines[key] = value, line
        for other in merged:
            for key in other:
                if key not in block:
                    block[key], block.lines[key] = other[key], other.lines[key]
        return block

    def _count(self, text: str, depth: int) -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            self._refuse(f"values nest deeper than {MAX_DEPTH} levels, the limit.")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            self._refuse(
                f"with aliases expanded, this passes the limit of {MAX_VALUES:,} values "
                f"or {MAX_BYTES // 1024} KiB."
            )

    def _count_again(self, value: Any, depth: int) -> None:
        self._count(value if isinstance(value, str) else "", depth)
        if not isinstance(value, str):
            for child in [*value, *value.values()] if isinstance(value, dict) else value:
                self._count_again(child, depth + 1)

    def _refuse_syntax(self, error: yaml.MarkedYAMLError) -> NoReturn:
        lines = self._text.rstrip("\n").split("\n")
        line = min(error.problem_mark.line + 1 if error.problem_mark else self._line, len(lines))
        start = error.context_mark.line + 1 if error.context_mark else line
        problem = f"{error.problem}"
        if "'\\t'" in problem:
            self._refuse("YAML does not allow a tab here. Use spaces.", line)
        if "simple key" in f"{error.context}":
            self._refuse("expected `key: value`, with a space after the colon.", start)
        if "alias" in f"{error.context}":
            problem = "a glob that starts with * needs quotes"
        elif "double-quoted" in f"{error.context}":
            problem += ". Put a path with backslashes in single quotes"
        elif "mapping values" in problem:
            problem += ". Check the indentation, and the colon on the line above"
        elif start < line and "block" not in f"{error.context}":
            problem += f", in the bracket or quote that opens on line {start}"
        self._refuse(f"this is not valid YAML: {problem}.", line)

    def _refuse(self, problem: str, line: int | None = None) -> NoReturn:
        where = f"{self._name}, line {line or self._line}" if self._numbered else self._name
        raise UsageError(f"{where}: {problem}") from None


def _line(event: Any) -> int:
    return event.start_mark.line + 1


class _Writer(yaml.SafeDumper):
    """Writes lists on one line, and quotes any text that would be read back as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        style = None
        if not text.isprintable():
            style = '"'
        elif text.lower() in NULLS or natural(text) != text:
            style = "'"
        return self.represent_scalar(_TAG + "str", text, style)


_Writer.add_representer(str, _Writer.text)
_Writer.add_representer(list, lambda w, items: w.represent_sequence(_TAG + "seq", items, True))
_Writer.add_representer(tuple, lambda w, items: w.represent_sequence(_TUPLE, items, True))

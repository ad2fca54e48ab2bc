"""Find every field of the files in a folder, and write the folder again with some replaced."""

import copy
import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from tests.support.stored import read_stored, write_stored

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
DUMPER = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class Embedded(dict):
    """A document that another one holds as text, as a checkpoint holds its config."""

    def __init__(self, document, dump):
        super().__init__(document)
        self.dump = dump


@dataclass(frozen=True)
class Field:
    """One place, in every file that has it. A forger keeps the copies of a config alike."""

    document: str
    path: tuple
    part: str = "value"  # or "key", or "entry" for a new one in a list or a mapping

    def __str__(self):
        return f"{self.document}: the {self.part} at {'.'.join(map(str, self.path))}"


class StoredFolder:
    def __init__(self, folder):
        self.bytes, self.documents, self.tensors = {}, {}, {}
        for path in sorted(Path(folder).rglob("*")):
            name = path.relative_to(folder)
            if not path.is_file() or path.suffix == ".pyc" or "tfevents" in path.name:
                continue
            self.bytes[name] = text = path.read_bytes()
            if path.suffix == ".safetensors":
                document, self.tensors[name] = read_stored(path)
                self.documents[name] = _opened(document)
            elif path.suffix == ".jsonl":
                self.documents[name] = [json.loads(line) for line in text.splitlines()]
            elif path.suffix == ".json":
                self.documents[name] = _opened(json.loads(text))
            elif path.suffix == ".yaml":
                self.documents[name] = Embedded(yaml.load(text, LOADER), _as_yaml)
        self.values, self._places = {}, {}
        for name, document in self.documents.items():
            kind = "safetensors" if name in self.tensors else name.name
            self._find(document, name, (), kind, ())

    def _find(self, node, file, place, document, path):
        if isinstance(node, Embedded) and node.dump is _as_yaml:
            document, path = "config", ()
        is_tree = isinstance(node, dict | list)
        found = {"entry" if is_tree else "value": node}
        if path and isinstance(path[-1], str):
            found["key"] = path[-1]
        for part, value in found.items():
            self.values[field := Field(document, path, part)] = value
            self._places.setdefault(field, []).append((file, place))
        if is_tree:
            for key, child in node.items() if isinstance(node, dict) else enumerate(node):
                self._find(child, file, (*place, key), document, (*path, key))

    def write(self, folder, fields=(), marker=None, only=None):
        """With `only`, the files of other names keep their copy of a field as it was."""
        changed = {}
        for field in sorted(fields, key=lambda field: (-len(field.path), field.part == "key")):
            for file, place in self._places[field]:
                if only in (None, file.name):
                    if file not in changed:
                        changed[file] = copy.deepcopy(self.documents[file])
                    _put(changed[file], place, field.part, marker)
        shutil.rmtree(folder, ignore_errors=True)
        for name, content in self.bytes.items():
            path = Path(folder, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            if name in changed:
                self._write(name, path, _closed(changed[name]))
            else:
                path.write_bytes(content)

    def replace_text(self, folder, replacements):
        """Rewrite these words in place, in every document of the folder."""
        for name, document in self.documents.items():
            text = json.dumps(_closed(document))
            for old, new in replacements.items():
                text = text.replace(old, new)
            self._write(name, Path(folder, name), json.loads(text))

    def _write(self, name, path, document):
        if name in self.tensors:
            write_stored(path, document, self.tensors[name])
        elif path.suffix == ".jsonl":
            path.write_text("".join(f"{json.dumps(row)}\n" for row in document))
        else:
            path.write_text(document if path.suffix == ".yaml" else json.dumps(document))


def _put(document, place, part, marker):
    parent, node = None, document
    for key in place:
        parent, node = node, node[key]
    if part == "value":
        parent[place[-1]] = marker
    elif part == "key":
        parent[marker] = parent.pop(place[-1])
    elif isinstance(node, dict):
        node["added"] = marker
    else:
        node.append(marker)


def _as_yaml(document):
    return yaml.dump(document, Dumper=DUMPER, sort_keys=False)


def _opened(node):
    if isinstance(node, dict):
        return {key: _opened(x) for key, x in node.items()}
    if isinstance(node, list):
        return [_opened(x) for x in node]
    if isinstance(node, str) and node.startswith("{"):
        with suppress(ValueError):
            return Embedded(json.loads(node), json.dumps)
    if isinstance(node, str) and "\n" in node:
        with suppress(yaml.YAMLError, TypeError, ValueError):
            return Embedded(yaml.load(node, LOADER), _as_yaml)
    return node


def _closed(node):
    if isinstance(node, dict):
        plain = {key: _closed(x) for key, x in node.items()}
        return node.dump(plain) if isinstance(node, Embedded) else plain
    return [_closed(x) for x in node] if isinstance(node, list) else node

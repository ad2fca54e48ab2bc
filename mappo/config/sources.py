"""Where a config starts from: a preset, a file, a run folder or the general defaults."""

import os
from collections.abc import Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from mappo.config.documents import LinedDict, read_file
from mappo.config.overrides import read_overrides
from mappo.config.provenance import Provenance
from mappo.config.scalars import is_null
from mappo.config.settings import Keys, Setting, apply, read_settings
from mappo.errors import UsageError

DEFAULT_PRESET = "spread"
# Where to write and whom to trust is for the user to say each time, and never for a run.
NEVER_INHERITED = {"run_dir": None, "trust": False}
_PACKAGE = Path(__file__).resolve().parents[1]


def presets() -> dict[str, str]:
    """Each preset's name, and its first comment line, which says what it is for."""
    found = {}
    for name, path in _preset_files().items():
        comments = (x for x in path.read_text("utf-8-sig").splitlines() if x.startswith("#"))
        found[name] = next(comments, "").lstrip("#").strip()
    return found


def load(words: Sequence[str | os.PathLike[str]], keys: Keys) -> tuple[dict[str, Any], Provenance]:
    """The keys that a command's source sets, as nested dicts. Its overrides are the `changes`."""
    source = words[0] if words and _is_source(words[0]) else None
    overrides = read_overrides(words if source is None else words[1:], keys)
    if source is None and any(setting.name == "env.id" for setting in overrides):
        return {}, Provenance(changes=tuple(overrides))
    path = _locate(DEFAULT_PRESET if source is None else source)
    document = read_file(path)
    if is_null(document):
        document = LinedDict()
    if not isinstance(document, LinedDict):
        raise UsageError(
            f"{path}, line 1: expected lines of `key: value`, with a space after the colon."
        )
    tree = apply(read_settings(document, keys, str(path)), {})
    tree.setdefault("name", path.stem)
    if any(x.name == "steps" for x in overrides) and tree.get("schedule_steps") == tree.get(
        "steps"
    ):
        tree.pop("schedule_steps", None)  # as in a run's config.yaml, where it only repeats steps
    is_run = source is not None and path.parent == Path(os.path.expanduser(source))
    run = path.parent if is_run else None
    if run:
        tree = {name: x for name, x in tree.items() if name not in NEVER_INHERITED}
    return tree, Provenance(run, source is None, tuple(overrides), path)


def override(tree: dict[str, Any], settings: list[Setting]) -> dict[str, Any]:
    """Apply settings. Another environment takes neither the old one's arguments nor its name."""
    env = tree.get("env", {})
    ids = [setting.value for setting in settings if setting.name == "env.id"]
    if ids and env.get("id") not in (None, ids[-1]):
        env.pop("kwargs", None)
        tree.pop("name", None)
    return apply(settings, tree)


def is_preset(file: Path | None) -> bool:
    return file is not None and file.resolve() in (x.resolve() for x in _preset_files().values())


def _preset_files() -> dict[str, Path]:
    """A wheel has them inside the package, and a checkout in `configs/` beside it."""
    packaged = _PACKAGE / "presets"
    folder = packaged if packaged.is_dir() else _PACKAGE.parent / "configs"
    return dict(sorted((path.stem, path) for path in folder.glob("*.yaml")))


def _is_source(word: str | os.PathLike[str]) -> bool:
    if not isinstance(word, str) or os.path.exists(word):
        return True
    before, equals, _ = word.partition("=")
    return not word.lstrip().startswith("--") and (not equals or "/" in before or "\\" in before)


def _locate(source: str | os.PathLike[str]) -> Path:
    files = _preset_files()
    if isinstance(source, str) and source in files:
        return files[source]
    path = Path(os.path.expanduser(source))
    if os.path.isdir(path):
        if not (path / "config.yaml").is_file():
            raise UsageError(
                f"{path} is a folder with no config.yaml. Give a run folder or a file."
            )
        return path / "config.yaml"
    if path.suffix == ".safetensors":
        raise UsageError(f"{path} holds weights, not a config. Start from it with init_from={path}")
    if os.path.exists(path):
        return path
    word = os.fspath(source)
    if isinstance(source, str) and (preset := word.lower().replace("_", "-")) in files:
        return files[preset]
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        nearby = [str(other) for other in path.parent.glob("*")] if path.parent.is_dir() else []
        close = get_close_matches(str(path), nearby, 1, 0.8) or sorted({path.stem} & set(files))
        advice = f" Did you mean {close[0]}?" if close else ""
        raise UsageError(f"There is no file {path}.{advice}")
    advice = f"The presets are {', '.join(files)}."
    if "/" in word or ":" in word:
        advice = f"If it is an environment, write env.id={word}"
    elif close := get_close_matches(word, files, 1):
        advice = f"Did you mean {close[0]}?"
    raise UsageError(f"{word[:200]!r} is not a preset, a file or a run folder. {advice}")

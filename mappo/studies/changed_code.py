"""Whether the runs of a sweep were made by the code and the opponents that it names today."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from mappo.config import Config
from mappo.run import sources
from mappo.run.trust import named_code
from mappo.system.imports import import_root, loaded_source, local_file, own_file, source_of


def changed_since(
    recorded: Mapping[str, str], config: Config, opponents: Mapping[str, str]
) -> list[str]:
    """The files and opponents whose checksum is no longer the one that a run has recorded.

    Files are looked for beside the code that the user's config names, once that has been imported.
    """
    folders, changed = set(_folders(config)), sources.changed(recorded, opponents)
    for name, checksum in recorded.items():
        path = PurePosixPath(name)
        if not path.is_absolute() and ".." not in path.parts:
            files = [folder / path for folder in folders if os.path.isfile(folder / path)]
            if files and checksum not in map(sources.checksum, files):
                changed.append(name)
    return changed


def code_checksums(config: Config) -> dict[str, str]:
    """Of the user's files that this config has imported, with an entry for each that failed to."""
    modules = {x: loaded_source(x) for x in map(source_of, named_code(config).values())}
    failed = {source: "not imported" for source, module in modules.items() if module is None}
    return sources.checksums(filter(None, modules.values())) | failed


def _folders(config: Config) -> Iterator[Path]:
    for source in map(source_of, named_code(config).values()):
        if (module := loaded_source(source)) is None:  # as an edit has broken it
            yield from local_file(os.path.expanduser(source)).parents
        elif own_file(module):
            yield import_root(module)

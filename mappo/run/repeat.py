"""A new run from the config of an earlier one, and what that config does not carry over."""

from collections.abc import Container
from contextlib import suppress

from mappo.config import Config
from mappo.config.keys import file_of, was_set
from mappo.errors import UsageError
from mappo.run.record import CONFIG, RESUMED, RunRecord


def repeat_notes(config: Config, given: Container[str] = ()) -> list[str]:
    """`given` has the keys of what the new run is given in code."""
    file, notes = file_of(config), []
    if not (file and file.name == CONFIG and file.is_file()):
        return []
    with suppress(UsageError):
        record = RunRecord.read(file.parent)
        for key, text in (record.in_code or {}).items():
            named = was_set(config, key if key.startswith("model.") else f"{key}.id")
            if not (key in given or named or key.startswith(RESUMED)):
                notes.append(
                    f"{record.folder} was given {key}={text} in code. Its config does not hold "
                    "that, so the new run goes without. To repeat the run, give it again."
                )
        if record.lost:
            notes.append(
                f"{record.lost} So the new run takes the defaults for the keys that it lacks. "
                f"`mappo train --resume {record.folder}` writes it anew."
            )
    return notes

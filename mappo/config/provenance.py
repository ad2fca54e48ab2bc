"""Where a config came from, which is no setting and so is neither compared nor saved."""

from dataclasses import dataclass, field
from pathlib import Path

from mappo.config.settings import Setting


@dataclass(frozen=True)
class Provenance:
    run: Path | None = field(default=None, compare=False)  # the run folder that it was read from
    default_preset: bool = field(default=False, compare=False)  # taken since nothing was named
    changes: tuple[Setting, ...] = field(default=(), compare=False)  # the caller's, in order
    file: Path | None = field(default=None, compare=False)  # that it was loaded from

    def was_set(self, key: str) -> bool:
        """Whether the caller has set this key, or a mapping that holds it."""
        return any(f"{key}.".startswith(f"{change.name}.") for change in self.changes)

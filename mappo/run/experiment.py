"""What shapes a run beside its weights. Every checkpoint holds it, and a resume is held to it."""

from dataclasses import dataclass, field

from mappo.run.policy_file import SavedPolicy


@dataclass(frozen=True)
class Experiment:
    config: str  # as in config.yaml
    in_code: dict[str, str]  # what the trainer was given as objects, as `{"env": "Maze(size=3)"}`
    sources: dict[str, str]  # checksums of the user's files, and of fixed opponents
    opponents: dict[str, SavedPolicy] = field(
        default_factory=dict
    )  # by group, or by a league's key

"""What shapes a run beside its weights. Every checkpoint holds it, and a resume is held to it."""

from dataclasses import dataclass, field

from mappo.run.policy_file import SavedPolicy


@dataclass(frozen=True)
class Identity:
    config: str  # as in config.yaml
    in_code: dict[str, str]  # what the trainer was given as objects, as `{"env": "Maze(size=3)"}`
    variables: dict[str, str] | None  # what their code reads, as `{"env.SIZE": "3"}`, if known
    sources: dict[str, str]  # checksums of the user's files, and of fixed opponents
    opponents: dict[str, SavedPolicy]  # by group, or by a league's key
    earlier_limits: dict[str, str] = field(default_factory=dict)  # that its schedules have had

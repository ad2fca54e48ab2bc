"""`score.json`: what `mappo eval --json` said of a run's final policy, and what it was asked."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SCORE = "score.json"


@dataclass(frozen=True)
class Scoring:
    episodes: int
    overrides: tuple[str, ...] = ()

    def __str__(self) -> str:
        episodes = f"{self.episodes:,} episode{'s' * (self.episodes != 1)}"
        return f"{episodes} with {' '.join(self.overrides)}" if self.overrides else episodes


@dataclass(frozen=True)
class SavedScore:
    scoring: Scoring
    returns: dict[str, float]  # the mean per agent, for each group that the policy played
    written: float  # the file's time


def score_document(evaluation: dict[str, Any], scoring: Scoring, env_steps: int) -> bytes:
    document = {"env_steps": env_steps, "overrides": scoring.overrides, **evaluation}
    return json.dumps(document).encode() + b"\n"


def read_score(run: Path, env_steps: int) -> SavedScore | None:
    """None if there is none, or if the run has trained on since."""
    try:
        document = json.loads((run / SCORE).read_bytes())
        if document["env_steps"] != env_steps:
            return None
        scoring = Scoring(int(document["episodes"]), tuple(map(str, document["overrides"])))
        groups = document["groups"].items()
        returns = {name: float(x["mean"]) for name, x in groups if x["player"] == "policy"}
        return SavedScore(scoring, returns, (run / SCORE).stat().st_mtime)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None

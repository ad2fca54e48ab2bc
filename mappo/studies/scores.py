"""`score.json`: what `mappo eval --json` said of a run's final policy, and what it was asked."""

import json
from dataclasses import dataclass
from math import isfinite
from pathlib import Path
from typing import Any

from mappo.studies.text import counted

SCORE = "score.json"


@dataclass(frozen=True)
class Scoring:
    episodes: int
    overrides: tuple[str, ...] = ()
    sample: bool | None = None  # as --sample or --greedy asked; None is each policy's own mode

    def __str__(self) -> str:
        episodes = counted(self.episodes, "episode")
        return f"{episodes} with {' '.join(self.overrides)}" if self.overrides else episodes


@dataclass(frozen=True)
class SavedScore:
    scoring: Scoring
    returns: dict[str, float]  # the mean per agent, for each group that the policy played
    per_episode: dict[str, float]  # by `final/KEY` and `info/KEY`; an older score has fewer
    sources: dict[str, str]  # checksums of the files and opponents that its overrides name
    written: float  # the file's time
    mode: str  # in which the policy played: sampled or greedy


def score_document(
    evaluation: dict[str, Any], scoring: Scoring, sources: dict[str, str], env_steps: int
) -> bytes:
    asked = {"env_steps": env_steps, "overrides": scoring.overrides, "sources": sources}
    asked["asked_sample"] = scoring.sample
    return json.dumps(asked | evaluation).encode() + b"\n"


def read_score(run: Path, env_steps: int) -> SavedScore | None:
    """None if there is none, if it is damaged, or if the run has trained on since."""
    try:
        document = json.loads((run / SCORE).read_bytes())
        if document["env_steps"] != env_steps:
            return None
        overrides, asked = tuple(map(str, document["overrides"])), document.get("asked_sample")
        scoring = Scoring(
            int(document["episodes"]), overrides, None if asked is None else bool(asked)
        )
        groups = document["groups"].items()
        returns = {name: float(x["mean"]) for name, x in groups if x["player"] == "policy"}
        per_episode = {
            f"{kind}/{key}": float(x)
            for kind in ("final", "info")
            for key, x in document.get(kind, {}).items()
            if x is not None and isfinite(x)
        }
        if not all(map(isfinite, returns.values())):
            return None
        sources = dict(document.get("sources", {}))
        written = (run / SCORE).stat().st_mtime
        mode = "sampled" if document.get("sample") else "greedy"
        return SavedScore(scoring, returns, per_episode, sources, written, mode)
    except (
        OSError,
        ValueError,
        KeyError,
        TypeError,
        AttributeError,
        OverflowError,
        RecursionError,
    ):
        return None

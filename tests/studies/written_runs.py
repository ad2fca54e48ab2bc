"""Run folders written by hand, with numbers that are known."""

import csv
import json
from pathlib import Path

from mappo import Config

UPDATE = 100  # steps; each takes two seconds


def write_run(folder, returns, *words, seed=0, planned=None, group="agent", logs=None, **record):
    """One update per return. None is an update before any episode has ended.

    Each update also logs `logs`, in which a list has one value for each update. `record` goes into
    `run.json`.
    """
    folder = Path(folder)
    folder.mkdir(parents=True)
    steps = (planned or len(returns)) * UPDATE
    config = Config.load("env.id=mappo/spread", f"steps={steps}", f"seed={seed}")
    config = config.replace(*words)
    (folder / "config.yaml").write_text(
        config.replace({"name": config.name or "spread"}).to_yaml(), "utf-8"
    )
    (folder / "run.json").write_text(json.dumps({"in_code": {}, "sources": {}} | record))
    with (folder / "metrics.jsonl").open("w") as file:
        for update, value in enumerate(returns, 1):
            row = {"env_steps": update * UPDATE, "seconds": 2.0 * update, f"kl/{group}": update}
            row |= {} if value is None else {f"return/{group}": value, "episodes": 1}
            for name, x in (logs or {}).items():
                row[name] = x[update - 1] if isinstance(x, list) else x
            print(json.dumps(row), file=file)
    return folder


def write_score(folder, mean, updates, overrides=(), **more):
    groups = {"agent": {"player": "policy", "mean": mean}, "prey": {"player": "random", "mean": 0}}
    document = {"env_steps": updates * UPDATE, "episodes": 10, "overrides": overrides}
    Path(folder, "score.json").write_text(json.dumps(document | {"groups": groups} | more))


def results(folder="out"):
    with Path(folder, "results.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))

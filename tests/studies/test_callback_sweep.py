"""From one command to a table of a method, its settings and its baseline."""

import json
import re
from pathlib import Path

from mappo.cli import main
from tests.studies.written_runs import results

METHOD = """
import mappo

class Cost(mappo.Callback):
    def __init__(self, weight):
        self.weight = weight

    def on_update(self, trainer, metrics):
        metrics["weight"] = self.weight
"""
SWEEP = (
    *("sweep", "env.id=mappo/recall", "rollout.envs=8", "rollout.length=32", "steps=256"),
    *("model.hidden=[8]", "device=cpu", "--seeds", "1", "--episodes", "16", "--out", "sweep"),
    *("--grid", "callbacks.c.id=cost.py:Cost,null", "callbacks.c.kwargs.weight=1,2"),
)


def test_each_value_gets_a_line_with_its_success_rate(capsys):
    Path("cost.py").write_text(METHOD)
    assert main(list(SWEEP)) == 0
    assert re.search(r"(sampled|greedy) +final/success", capsys.readouterr().out)

    assert main(["report", "sweep", "--out", "out"]) == 0
    assert [row["run"] for row in results()] == [
        "recall callbacks.c.id=cost.py:Cost callbacks.c.kwargs.weight=1",
        "recall callbacks.c.id=cost.py:Cost callbacks.c.kwargs.weight=2",
        "recall callbacks.c.id=null",
    ]
    scores = [json.loads(x.read_text()) for x in sorted(Path("sweep").glob("*/*/score.json"))]
    rates = [float(row["final/success_mean"]) for row in results()]
    assert rates == [score["final"]["success"] for score in scores]

    assert main(["report", "sweep", "--out", "out", "--metric", "weight"]) == 0
    assert [row["final_mean"] for row in results()] == ["1.0", "2.0", ""]

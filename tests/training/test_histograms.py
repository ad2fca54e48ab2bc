"""Histograms in TensorBoard: what they count, and that they change nothing."""

from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mappo import Callback, Trainer
from mappo.studies.experiments import arrange
from mappo.studies.runs import read_run
from mappo.training.histograms import histogram
from tests.support.capture import TapeRecorder
from tests.support.run_envs import Mortal
from tests.support.runs import PYTHON, assert_same_run, resume
from tests.support.trainers import UPDATE, steps, tiny, trained

ON = "histograms=true"


def stored(run="run"):
    """Each tag's histograms by update."""
    board = EventAccumulator(run, {"histograms": 0}, purge_orphaned_data=False).Reload()
    return {
        tag: [(x.step // UPDATE, x.histogram_value) for x in board.Histograms(tag)]
        for tag in board.Tags()["histograms"]
    }


def assert_counts(found, samples):
    samples = samples.double().cpu().numpy()
    expected = np.histogram(samples, [found.min, *found.bucket_limit])[0]
    assert found.bucket == expected.tolist() and found.num == len(samples)


def test_they_hold_the_rows_that_the_losses_count():
    advantages, seen = [], {}

    class Watch(Callback):
        def on_rollout(self, trainer, rollout):
            group = rollout.inputs.groups["agent"]
            seen["values"] = rollout.values["agent"][:-1][group.live]
            seen["actions"] = rollout.decisions["agent"].action.discrete[group.acting]

        def actor_loss(self, batch):
            advantages.append(batch.advantage[batch.mask])

    trained(*PYTHON, ON, steps(1), "env.reward=team", "env.kwargs.risk=0.3", callbacks=Watch())
    assert len(seen["actions"]) < len(seen["values"])  # the dead are live, and do not act
    for name, samples in (seen | {"advantages": torch.cat(advantages)}).items():
        assert_counts(stored()[f"{name}/agent"][0][1], samples)


def test_each_part_of_an_action_has_a_tag_in_the_environments_units():
    class Nested(Mortal):
        def action_space(self, agent):
            parts = {
                "move": Box(10, 20, (2,)),
                "say": Discrete(2, start=5),
                "keys": MultiBinary(17),
            }
            return Dict(parts)

        def step(self, actions):
            return super().step(dict.fromkeys(actions, 0))

    trained(ON, steps(1), "rollout.workers=0", "env.id=null", env=Nested)
    found = {k.removeprefix("actions/agent/"): x[0][1] for k, x in stored().items() if "act" in k}
    assert found.keys() == {"move/0", "move/1", "say", "keys"}
    assert 10 <= found["move/1"].min < found["move/1"].max <= 20
    assert (found["say"].min, found["say"].bucket_limit) == (4.5, [5.5, 6.5])


def test_they_change_no_bit_and_no_report_and_survive_resumes():
    plain = trained(steps(6), "run_dir=plain")
    assert not stored("plain") and not plain.loop.learner.advantages
    trained(ON, steps(6), "run_dir=whole")
    assert_same_run("plain", "whole")

    trained(ON, steps(3), f"schedule_steps={6 * UPDATE}", "checkpoint.every_seconds=0")
    max(Path("run/checkpoints").glob("step-*")).unlink()  # so update 3 is done again
    assert resume(steps(4)) == resume(steps(5), "histograms=false") == resume(steps(6), ON) == 0
    whole = stored("whole")
    assert len(whole) == 3
    assert stored() == {tag: [x for x in found if x[0] != 5] for tag, found in whole.items()}

    trained(ON, steps(6), "seed=4", "run_dir=seed")
    (panel,) = arrange([read_run(Path(run)) for run in ("plain", "seed")], "return")
    assert [len(line.runs) for line in panel.lines] == [2]


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_replayed_update_gives_its_own_advantages(where):
    words, recorder = (ON, steps(6), f"device={where}", "cpu_tapes=false"), TapeRecorder()
    eager = trained(*words, "run_dir=eager")
    replayed = Trainer(tiny(*words, "cuda_graphs=true"))
    if where == "cpu":
        replayed.loop.replay_graphs(recorder)
    replayed.train(progress=False)
    assert where == "cuda" or recorder.graphs == 2
    found, expected = (x.loop.learner.advantages for x in (replayed, eager))
    torch.testing.assert_close(found, expected, atol=1e-2, rtol=0)
    assert len({x.max for _, x in stored()["advantages/agent"]}) == 6


@pytest.mark.parametrize(
    "samples", [[0.0, 0.0], [1e30, 1e30], [1.0, 1.0000001], [True, False], [0, 99_999], [-3, 26]]
)
def test_any_range_is_counted_in_few_buckets(samples):
    found = histogram(torch.tensor(samples))
    assert sum(found.counts) == 2 and len(found.edges) == len(found.counts) + 1 <= 31


def test_no_rows_give_no_histogram():
    assert histogram(torch.zeros(0)) is histogram(torch.tensor([torch.nan])) is None

"""`env.restarts`: an environment that crashes is rebuilt, and its episode is cut."""

import os
import signal
import warnings
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import torch

import mappo
from mappo.adapters.reach import Request
from mappo.adapters.source import open_source
from mappo.algorithm.advantages import gae
from mappo.config.keys import EnvConfig
from mappo.errors import MappoWarning, RunError, UsageError
from tests.support.playing import check_masks, play
from tests.support.runs import RECURRENT
from tests.support.simulators import Crashing, Simulator, plan_crashes
from tests.support.trainers import tiny

CRASHING = "env.id=tests.support.simulators:Crashing"


def opened(workers, env=Crashing, **keys):
    """Four environments, with the first look taken in this process, which is quicker."""
    source = open_source(EnvConfig(**keys), env, torch.device("cpu"), workers_allowed=False)
    return closing(source.open(4, workers, state=False))


def seen(view):
    """The step and the level of each environment."""
    return view.groups["a"].observation[:, 0].tolist()


@pytest.mark.parametrize(
    ("how", "workers", "lost", "words"),
    [
        ("raise", 0, [1], "environment 1. Environment 1 failed.*the simulator broke"),
        ("raise", 1, [1], "environment 1. Environment 1 failed.*the simulator broke"),
        ("segfault", 2, [0, 1], "environments 0 to 1. .*environment 1 was killed by SIGSEGV"),
        ("hang", 1, [0, 1, 2, 3], "environments 0 to 3. Environment 1 has hung"),
    ],
)
def test_a_crash_cuts_the_episode_where_it_was_last_seen(how, workers, lost, words):
    before = set(psutil.Process().children())
    with opened(workers, restarts=1, timeout_seconds=2 if how == "hang" else 60) as batch:
        plan_crashes(f"1-3-{how}")
        with pytest.warns(MappoWarning, match=f"(?s)Restart 1 of 1 .* {words}"):
            first, steps, _ = play(batch, 4)
    assert set(psutil.Process().children()) == before
    for view, step in zip([first, *(x.view for x in steps)], steps, strict=False):
        check_masks(view, step)

    assert [x.abandoned is not None for x in steps] == [False, False, True, False]
    step, cut = steps[2], [index in lost for index in range(4)]
    outcome = step.outcomes["a"]
    assert step.abandoned.tolist() == step.view.first.tolist() == cut
    assert outcome.truncated.tolist() == [[x, x] for x in cut] and not outcome.terminated.any()
    assert outcome.reward.tolist() == [[0, 0] if x else [1, 2] for x in cut]
    assert [t for t, _ in seen(step.final)] == [2 if x else 3 for x in cut]
    assert [t for t, _ in seen(steps[3].view)] == [1 if x else 4 for x in cut]


@pytest.mark.filterwarnings("ignore:Restart")
def test_a_rebuilt_environment_may_crash_again_until_the_limit():
    with opened(0, restarts=3) as batch:
        plan_crashes("2-0-raise.1", "2-0-raise.2", "0-2-raise", "3-4-raise")
        steps = play(batch, 3)[1]
        assert [t for t, _ in seen(steps[-1].view)] == [1, 3, 3, 3]
        with pytest.raises(KeyError, match="the simulator broke"):
            batch.step({"a": torch.zeros(4, 2).long()})


def test_two_crashes_at_once_need_two_restarts():
    with opened(0, restarts=1) as batch:
        plan_crashes("0-1-raise", "3-1-raise")
        with pytest.raises(RunError, match="Environment 3 failed"), pytest.warns(match="Restart 1"):
            play(batch, 1)


def test_a_wrong_value_is_no_crash():
    class Misshapen(Simulator):
        def pay(self):
            return {"a_0": [1, 2] if self.t == 5 else 0}

    with opened(0, Misshapen, restarts=5) as batch, pytest.raises(UsageError, match="reward"):
        play(batch, 5)


def test_a_worker_that_died_between_steps_is_found_by_a_request_and_told_all():
    with opened(2, restarts=1) as batch:
        play(batch, 2)
        supervisor = batch.supervisor
        supervisor.follow(history := [Request("set_attr", "level", (10, 20, 30, 40))], 0)
        supervisor.carry_out(*history)
        os.kill(supervisor.carry_out(Request("get_attr", "pid"))[3], signal.SIGKILL)
        with pytest.warns(MappoWarning, match="environments 2 to 3.*SIGKILL"):
            assert supervisor.carry_out(Request("call", "raise_level")) == (11, 21, 31, 41)
        step = batch.step({"a": torch.zeros(4, 2).long()})
        assert step.abandoned.tolist() == [False, False, True, True]
        assert seen(step.final)[2:] == [[2, 0], [2, 0]]
        assert seen(step.view) == [[3, 11], [3, 21], [0, 30], [0, 40]]


@pytest.mark.parametrize("keys", [[], ["env.time_limit=terminal", "env.reward=team"]])
def test_a_cut_episode_is_bootstrapped_and_not_counted(keys):
    keys = [*keys, "rollout.length=10"]  # in which every environment finishes an episode
    config = tiny(CRASHING, "rollout.workers=0", "env.restarts=2", "env.metrics=[time]", *keys)
    with mappo.Trainer(config) as trainer:
        trainer.envs.set_attr("level", 7)
        plan_crashes("1-3-raise")
        with pytest.warns(MappoWarning, match="Restart 1 of 2"):
            metrics = trainer.step()
        assert trainer.envs.get_attr("level") == (7,) * 4
        later = trainer.step()
    for found in (metrics, later):
        assert (found["return/a"], found["episode_length/a"]) == (7.5, 5)
        assert (found["step_reward/a"], found["final/time"], found["env_restarts"]) == (
            1.5,
            27.5,
            1,
        )


def test_the_step_of_a_crash_has_no_advantage():
    def check(trainer, rollout):
        values, final = rollout.values["a"], rollout.final_values["a"]
        live = rollout.inputs.groups["a"].live
        advantage = gae(rollout.outcomes["a"], live, values, final, 0.5, 0.9)[:, 1]
        torch.testing.assert_close(advantage[2], torch.zeros(2), atol=1e-6, rtol=0)
        torch.testing.assert_close(
            advantage[1], torch.tensor([1, 2]) + 0.5 * values[2, 1] - values[1, 1]
        )
        checked.append(values[2, 1].abs().min() > 1e-4)

    checked, callback = [], mappo.Callback()
    callback.on_rollout = check
    config = tiny(CRASHING, "rollout.workers=0", "env.restarts=1", "env.time_limit=terminal")
    with mappo.Trainer(config, callbacks=[callback]) as trainer, pytest.warns(match="Restart"):
        plan_crashes("1-3-raise")
        trainer.step()
    assert checked == [True]


def test_a_run_survives_segfaults_in_training_and_evaluation_and_leaves_nothing_behind():
    """The evaluation's environments come after the 4 of the training."""
    process = psutil.Process()
    before = set(process.children())
    keys = ["env.restarts=2", "eval.every_steps=1", "eval.episodes=2", "rollout.workers=1"]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with mappo.Trainer(tiny(CRASHING, *keys)) as trainer:
            plan_crashes("2-2-segfault", "5-4-segfault")
            metrics = trainer.step()
            assert (metrics["eval/return/a"], metrics["eval/episode_length/a"]) == (7.5, 5)
            assert trainer.step()["env_restarts"] == 2
            plan_crashes("0-1-segfault")
            with pytest.raises(RunError, match="environment 0 was killed by SIGSEGV"):
                trainer.step()
    assert sum("Restart" in str(x.message) for x in caught) == 2
    assert set(process.children()) == before
    assert list(Path("run/checkpoints").glob("step-*56.safetensors"))


@pytest.mark.filterwarnings("ignore:Restart")
def test_a_league_with_memories_rates_no_game_that_was_cut():
    class Duel(Crashing):
        def pay(self):
            return {"a_0": 1.0, "a_1": -1.0}

    keys = ("league.past=0.5", "league.sides={one: [a_0], two: [a_1]}", *RECURRENT)
    with mappo.Trainer(tiny("rollout.workers=0", "env.restarts=1", *keys), env=Duel) as trainer:
        settle, games = trainer.loop.collector.opponents.settle, []
        trainer.loop.collector.opponents.settle = lambda *x: games.append(settle(*x)) or games[-1]
        plan_crashes("0-2-raise")
        assert trainer.step()["env_restarts"] == 1
    assert games[0].returns[games[0].ended].tolist() == [[5, -5], [5, -5]]


@pytest.mark.parametrize("key", ["env.restarts=1", "env.per_process=1"])
def test_a_batched_environment_refuses_the_keys(key):
    with pytest.raises(UsageError, match="is for Python environments"):
        mappo.Trainer(tiny(key))


@pytest.mark.filterwarnings("ignore:Restart")
@pytest.mark.parametrize("keys", [["model.memory=gru"], ["critic.actions=true"]], ids=str)
def test_a_step_that_crashed_is_not_blamed_whatever_the_critic_remembers_or_sees(keys):
    crashed = []

    class Watching(mappo.Callback):
        def on_advantages(self, trainer, batch):
            crashed.append(batch.advantages["a"][2, :3])

    config = tiny(CRASHING, "env.restarts=3", "rollout.workers=1", *keys)
    with mappo.Trainer(config, callbacks=[Watching()]) as trainer:
        plan_crashes("0-3-raise", "1-3-raise", "2-3-raise")
        assert trainer.step()["env_restarts"] == 3
    assert not crashed[0].any()

"""Whether a run's policy ends up sampled or greedy, and what finding that out costs."""

import sys
from pathlib import Path
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
import torch.distributed as dist
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

from mappo import Config, MappoWarning, Policy, Trainer, evaluate
from tests.support.processes import Process

BLIND = np.zeros(1, np.float32)
STEPS = 3200
KEYS = ("seed=0", "threads=1", "device=cpu", "run_dir=run", "model.hidden=[8]", f"steps={STEPS}")
KEYS += ("rollout.envs=8", "rollout.length=50", "rollout.workers=0", "ppo.epochs=1")
SPREAD = ("env.id=mappo/spread", "rollout.envs=128", "steps=25600", "env.kwargs.max_cycles=5")


def trained(env, *words, **code):
    trainer = Trainer(Config.load(*KEYS, *words), env=env, **code)
    trainer.train(progress=False)
    return trainer


class Steady(gymnasium.Env):
    """Any noise in the action costs. How much an episode pays is mostly the luck of its start."""

    observation_space, action_space = Box(0, 1, (1,)), Box(-1, 1, (1,))
    counts: ClassVar = {}

    def __init__(self):
        self.counts["built"] += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.luck, self.tried = 0, self.np_random.normal(), set()
        return BLIND, {}

    def step(self, action):
        self.t, self.counts["steps"] = self.t + 1, self.counts["steps"] + 1
        reward, ended = self.play(action)
        return BLIND, reward, ended, False, {}

    def play(self, action):
        return self.luck - float(action[0]) ** 2, self.t == 4


class Both(Steady):
    """Each button pays once, and the agent cannot see which it has pressed."""

    action_space = Discrete(2)

    def play(self, action):
        new, self.tried = action not in self.tried, {*self.tried, action}
        return float(new), self.t == 4


class UntilBoth(Both):
    def play(self, action):
        return super().play(action)[0], len(self.tried) == 2


class Improving(Both):
    """The pay rises all the time, as the return of a policy that still learns does."""

    def play(self, action):
        reward, ended = super().play(action)
        return reward + min(self.counts["steps"], STEPS) / 100, ended


class Fragile(Steady):
    def play(self, action):
        if self.counts["steps"] > self.counts.get("lasts", np.inf):
            raise OSError("the licence has run out")
        return super().play(action)


@pytest.fixture(autouse=True)
def counts():
    Steady.counts.clear()
    Steady.counts.update(built=0, steps=0)
    return Steady.counts


def test_greedy_play_is_chosen_where_it_is_better_and_the_best_checkpoint_keeps_its_mode():
    trainer = trained(Steady, "checkpoint.best=return/agent")
    assert trainer.policy.mode == Policy.load("run").mode == "greedy"
    assert "greedily" in trainer.mode_reason
    assert Policy.load("run/checkpoints/best.safetensors").mode == "sampled"
    assert trained(Steady, "run_dir=again").mode_reason == trainer.mode_reason


@pytest.mark.parametrize("env", [Both, Improving])
def test_sampled_play_is_chosen_where_it_is_better(env):
    trainer = trained(env)
    assert Policy.load("run").mode == "sampled" and "greedily" in trainer.mode_reason


@pytest.mark.parametrize("env", [Steady, UntilBoth])
def test_it_costs_under_a_twentieth_of_the_steps_and_builds_no_environment(env, counts):
    with Trainer(Config.load(*KEYS), env=env) as trainer:
        before = dict(counts)
        policy = trainer.train(progress=False)
    assert STEPS < counts["steps"] - before["steps"] < 1.05 * STEPS
    assert counts["built"] == before["built"]
    assert policy.mode == ("sampled" if env is UntilBoth else "greedy")


def test_one_environment_is_enough():
    assert trained(Steady, "rollout.envs=1", "rollout.length=400").policy.mode == "greedy"


def test_a_run_that_is_too_short_to_tell_samples():
    trainer = trained(Steady, "steps=200", "rollout.length=25")
    assert trainer.policy.mode == "sampled" and "too few" in trainer.mode_reason


@pytest.mark.parametrize(("env", "sample"), [(Steady, "true"), (Both, "false")])
def test_the_key_decides_outright(env, sample):
    trained(env, f"eval.sample={sample}")
    assert Policy.load("run").mode == ("sampled" if sample == "true" else "greedy")


def test_a_stopped_run_chooses_and_a_resumed_one_chooses_again():
    def stop(trainer, metrics):
        assert trainer.policy.mode == "sampled"
        if trainer.env_steps % STEPS == 0:
            trainer.stop()

    assert trained(Steady, "steps=1e6", callbacks=[stop]).policy.mode == "greedy"
    with Trainer.resume("run", env=Steady, callbacks=[stop]) as trainer:
        assert trainer.policy.mode == "greedy"
        trainer.step()
    assert Policy.load("run").mode == "sampled"


def test_the_last_evaluation_plays_as_the_policy_is_saved():
    logged = []
    trained(Steady, "eval.every_steps=1600", callbacks=[lambda _, x: logged.append(x)])
    assert [x["eval/sampled"] for x in logged if "eval/sampled" in x] == [1, 0]


def test_a_failure_of_the_trial_does_not_cost_the_run(counts):
    def expire(trainer, metrics):
        if trainer.finished:
            counts["lasts"] = counts["steps"]

    with pytest.warns(MappoWarning, match=r"(?s)could not be tried.*licence"):
        trainer = trained(Fragile, callbacks=[expire])
    assert trainer.env_steps == STEPS and Policy.load("run").mode == "sampled"


def on_a_rank(rank):
    Steady.counts.update(built=0, steps=0)
    store = Path("store").resolve().as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    trainer = trained(Steady, "rollout.envs=4")
    Path(f"rank-{rank}").write_text(f"{trainer.policy.mode}, since {trainer.mode_reason}")


def test_two_ranks_choose_together(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    endings = [x.wait() for x in [Process(on_a_rank, rank) for rank in (0, 1)]]
    assert [ending.code for ending in endings] == [0, 0], endings
    assert Path("rank-0").read_text() == Path("rank-1").read_text()
    assert Path("rank-1").read_text().startswith("greedy") and Policy.load("run").mode == "greedy"


class Duel(ParallelEnv):
    """A point goes to whoever aims more steadily, and both pay a little for their noise."""

    possible_agents = ("duellist_0", "duellist_1")

    def observation_space(self, agent):
        return Steady.observation_space

    def action_space(self, agent):
        return Steady.action_space

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, BLIND), {}

    def step(self, actions):
        misses = {agent: abs(float(x[0])) for agent, x in actions.items()}
        winner, self.agents = min(misses, key=misses.get), []
        rewards = {agent: (agent == winner) - 0.1 * x for agent, x in misses.items()}
        seen, ended = dict.fromkeys(misses, BLIND), dict.fromkeys(misses, True)
        return seen, rewards, ended, dict.fromkeys(misses, False), {}


@pytest.mark.parametrize(
    ("env", "keys", "reason"),
    [(Duel, ["env.time_limit=terminal"], "another loses"), (Steady, ["ppo.magnet=0.1"], "magnet")],
)
def test_what_an_opponent_could_exploit_is_sampled(env, keys, reason):
    trainer = trained(env, *keys)
    assert trainer.policy.mode == "sampled" and reason in trainer.mode_reason


def test_a_tensor_task_resumes_exactly_after_the_trial():
    first = trained(None, *SPREAD, "steps=19200", "schedule_steps=25600")
    assert "greedily" in first.mode_reason
    resumed = Trainer.resume("run", "steps=25600").train(progress=False)
    whole = trained(None, *SPREAD, "run_dir=whole", "eval.sample=true").policy
    weights = [x.modules["agent"].state_dict() for x in (resumed, whole)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


def test_a_sampled_policy_scores_as_its_curve_says():
    trainer = trained(Both)
    curve = trainer.counters.returns["return/agent"]
    assert evaluate("run", env=Both).scores["agent"].mean == pytest.approx(curve, abs=0.15)


class Long(gymnasium.Env):
    """One action pays 1 at each of 50 steps, or else a change of action does."""

    observation_space, action_space = gymnasium.spaces.Discrete(1), gymnasium.spaces.Discrete(2)

    def __init__(self, pays):
        self.pays = pays

    def reset(self, seed=None, options=None):
        self.steps = self.last = 0
        return 0, {}

    def step(self, action):
        paid = action == 1 if self.pays == "one" else action != self.last
        self.steps, self.last = self.steps + 1, action
        return 0, float(paid), self.steps == 50, False, {}


@pytest.mark.parametrize(("pays", "mode"), [("one", "greedy"), ("a change", "sampled")])
def test_episodes_too_long_for_pairs_are_held_against_the_training_return(pays, mode):
    keys = ("steps=6000", "seed=0", "threads=1", "rollout.workers=0", f"env.kwargs.pays={pays}")
    trainer = Trainer(Config.load(*keys), env=Long)
    assert trainer.train(progress=False).mode == mode and "in training" in trainer.mode_reason

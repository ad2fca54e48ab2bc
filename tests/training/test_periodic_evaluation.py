"""Evaluation during training: the environments that it keeps, and its own settings."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch

from mappo import Config, Trainer, UsageError
from mappo.inference.eval_config import for_evaluation
from mappo.training.periodic_evaluation import PeriodicEvaluation
from tests.support.games import HERE, Counting
from tests.support.trainers import small_trainer, tiny
from tests.support.updates import weights

EVERY = ("eval.every_steps=1", "eval.episodes=3", "eval.sample=true")


def counted(base):
    class Counted(base):
        built = closed = 0

        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            Counted.built += 1

        def close(self):
            Counted.closed += 1

    return Counted


class Lucky(Counting):
    """Draws from every global stream, also when it is built."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.luck = self.draw()

    def draw(self):
        return random.random() + np.random.rand() + torch.rand(()).item()

    def step(self, actions):
        seen, rewards, *rest = super().step(actions)
        return seen, {a: x + self.luck + self.draw() for a, x in rewards.items()}, *rest


class Ageing(Counting):
    """Whatever the seed, each of its episodes is longer than the one before."""

    def reset(self, seed=None, options=None):
        self.length += 1
        return super().reset()

    def observe(self):
        return {agent: seen + self.length for agent, seen in super().observe().items()}


class Unseeded(Counting):
    def observe(self):
        return {a: np.random.default_rng().random(1, np.float32) for a in self.agents}


def scores(evaluation, policy):
    return {k: x for k, x in evaluation.evaluate(policy)[0].items() if k != "time/eval"}


def test_environments_are_kept_until_the_trainer_closes():
    env = counted(Counting)
    with small_trainer(env, *EVERY, "eval.video=true") as trainer:
        assert env.built - env.closed == 4  # training's
        trainer.step()
        built = env.built
        trainer.step()
        assert (env.built, env.built - env.closed) == (built, 4 + 3 + 1)
    assert env.built == env.closed


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (Lucky, ["fixed.b=random"]),
        (Ageing, []),
        ("mappo/navigation", ["env.kwargs.max_cycles=3"]),
        ("mpe/simple_spread-v4", ["env.max_steps=3"]),
        ("vmas/balance", ["env.max_steps=3"]),
        ("classic/tictactoe-v3", ["model.memory=gru"]),
    ],
)
def test_kept_and_reopened_environments_play_the_same_episodes(env, words):
    with small_trainer(env, *EVERY, *words) as trainer:
        evaluation, policy = PeriodicEvaluation(trainer.parts, None), trainer.policy
    first = scores(evaluation, policy)
    assert scores(evaluation, policy) == first
    evaluation.close()
    assert scores(evaluation, policy) == first
    evaluation.close()


def test_environments_that_never_start_alike_are_built_anew_only_once():
    env, built = counted(Unseeded), []
    with small_trainer(env, *EVERY) as trainer:
        for _ in range(4):
            trainer.step()
            built.append(env.built)
    assert np.diff(built).tolist() == [3, 0, 0]


def test_other_settings_apply_to_evaluation_alone_and_leave_trainings_bits():
    def trained(*words):
        random.seed(0), np.random.seed(0), torch.manual_seed(0)
        with small_trainer(Lucky, "env.kwargs.length=4", "fixed.b=random", *words) as trainer:
            return [trainer.step() for _ in range(2)][-1], weights(trainer.networks)

    metrics, found = trained(*EVERY, "eval.env.kwargs.length=7")
    assert (metrics["episode_length/a"], metrics["eval/episode_length/a"]) == (4, 7)
    assert torch.equal(found, trained()[1])


def test_evaluation_may_have_more_agents_also_in_a_fixed_group():
    words = ["env.kwargs.bonus=10", f"fixed.b={HERE}:always_two"]
    more = "eval.env.kwargs.agents=[a_0,a_1,a_2,b_0,b_1]"
    with small_trainer(f"{HERE}:Counting", *EVERY, *words, more) as trainer:
        metrics = trainer.step()
    assert (metrics["return/b"], metrics["eval/return/b"]) == (3 * (2 + 10), 3 * (2 + 10 / 2))


def test_nested_settings_keep_their_neighbours():
    words = ["env.kwargs.map.size=5", "env.kwargs.map.walls=2", "env.kwargs.N=3"]
    config = for_evaluation(Config().replace(*words, "eval.env.kwargs.map.size=9"))
    assert config.env.kwargs == {"map": {"size": 9, "walls": 2}, "N": 3}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("eval.env.kwargs.N=4", r"observation is Box.*\(18,\).*\(24,\)"),
        ("eval.env.kwargs.continuous_actions=true", r"action is Discrete\(5\)"),
        ("eval.env.kwargs.M=4", "no such setting"),
        ("env.id=mappo/recall eval.env.kwargs.N=4 groups=separate", "matches nothing"),
    ],
)
def test_settings_that_do_not_fit_are_refused_before_the_run(words, message):
    with pytest.raises(UsageError, match=rf"With eval\.env\.kwargs=.*{message}"):
        Trainer(tiny(*EVERY, *words.split()))
    assert not Path("run").exists()

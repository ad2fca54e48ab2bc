"""`final/KEY`: the environment's metrics at an episode's last step, in training and evaluation."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete

from mappo import MappoWarning, Trainer, evaluate
from mappo.cli import main
from scripts.benchmarks.launches import Launches
from tests.inference.test_evaluation import GROUP, Staggered
from tests.support import small_envs as envs
from tests.support.games import lively_policy
from tests.support.stored import rows
from tests.support.trainers import small_trainer, steps, trained
from tests.support.updates import run

pytestmark = pytest.mark.filterwarnings("error::mappo.MappoWarning")
WON = {"env.metrics": ["battle_won"], "rollout.length": 10, "rollout.envs": 2}


class Battle(envs.Counting):
    """Won at its last step. The reset that follows says that it is not."""

    def info(self, agent):
        return {"battle_won": self.t == self.length, "t": self.t}


class Silent(envs.Counting):
    def info(self, agent):
        return {"battle_won": np.True_} if self.t == self.length else {}


class Costly(envs.Dying):
    """The last agent wins, after the others have left with the battle open."""

    def info(self, agent):
        return {"battle_won": self.t == 6}


class Overruled(Battle):
    def step(self, actions):
        *rest, infos = super().step(actions)
        return *rest, {"agent_0": {"battle_won": False}, "__common__": infos["agent_0"]}


class Turns(envs.Duel):
    def step(self, action):
        super().step(action)
        for info in self.infos.values():
            info["battle_won"] = self.t == self.moves


class Common(envs.TwoStep):
    def step(self, actions):
        *rest, ended, cut, _ = super().step(actions)
        return *rest, ended, cut, {"__common__": {"battle_won": ended["__all__"]}, 0: {}}


class Tuples(envs.Lists):
    def step(self, actions):
        return *super().step(actions)[:4], {"battle_won": self.t == 3}


class Single(gymnasium.Env):
    """It keeps one info, and changes that in place."""

    observation_space, action_space = envs.NUMBER, Discrete(2)

    def __init__(self):
        self.info = {}

    def reset(self, seed=None, options=None):
        self.t, self.info["battle_won"] = 0, False
        return envs.number(0), self.info

    def step(self, action):
        self.t += 1
        self.info["battle_won"] = self.t == 5
        return envs.number(self.t), 0.0, self.t == 5, False, self.info


@pytest.mark.parametrize(
    ("env", "per_step"),
    [
        *[(Battle, 0.2), (Silent, 1), (Costly, 0.1), (Overruled, 0.2)],
        *[(Turns, 0.3), (Common, 0.5), (Tuples, 0.3), (Single, 0.2)],
    ],
)
def test_a_battle_that_is_always_won_has_a_win_rate_of_1(env, per_step):
    with small_trainer(env, WON, "eval.every_steps=1", "eval.episodes=3") as trainer:
        metrics = trainer.step()
    assert metrics["final/battle_won"] == metrics["eval/final/battle_won"] == 1
    assert metrics["info/battle_won"] == pytest.approx(per_step)


def test_workers_report_the_step_at_which_max_steps_cuts():
    keys = {"env.metrics": ["battle_won", "t"], "env.max_steps": 3, "rollout.workers": 1}
    with small_trainer(f"{__name__}:Battle", WON, keys) as trainer:
        metrics = trainer.step()
    assert (metrics["final/t"], metrics["final/battle_won"]) == (3, 0)


def test_an_ending_without_the_key_is_left_out_with_a_warning():
    with pytest.warns(MappoWarning, match=r"step 3 of environment 0.*final/battle_won leaves"):
        (metrics,) = run(small_trainer(Silent, WON, "env.max_steps=3"), 1)
    assert "final/battle_won" not in metrics


def test_it_is_repeated_while_no_episode_ends_also_after_a_resume():
    trained(f"env.id={__name__}:Battle", "env.kwargs.length=10", "env.metrics=[t]", steps(3))
    with pytest.warns(MappoWarning, match="episodes restart"):
        Trainer.resume("run", steps(4)).train(progress=False)
    assert [row.get("final/t") for row in rows()] == [None, 10, 10, 10]


class Timed(Staggered):
    """Reports each episode's age, in a tensor that it reuses, and whether it is long."""

    def reset(self, seed):
        self.age = torch.zeros_like(self.lengths)
        return super().reset(seed)

    def step(self, actions):
        self.age.copy_(self.t + 1)
        step = super().step(actions)
        odd = torch.where(self.age % 2 == 1, self.age, torch.nan)
        step.metrics.update(age=self.age, long=self.age > 2, odd=odd, never=odd * torch.nan)
        return step


def finals(metrics, prefix="final/"):
    return {k.removeprefix(prefix): x for k, x in metrics.items() if k.startswith(prefix)}


def test_each_episode_of_a_tensor_task_counts_once():
    (metrics,) = run(small_trainer(Timed, "rollout.envs=3", "rollout.length=9"), 1)
    # Nine episodes of 1 step, four of 2 and one of 9. The ninth waits for the fifth of 2 steps.
    assert finals(metrics) == pytest.approx({"age": 25 / 13, "long": 1 / 13, "odd": 17 / 9})


def test_evaluation_takes_only_the_episodes_that_it_counts():
    result = evaluate(lively_policy({"a": GROUP}), episodes=3, env=Timed)
    assert result.final == pytest.approx({"age": 4, "long": 1 / 3, "odd": 5})


def test_vmas_reports_from_before_its_reset_and_names_an_unknown_key():
    from vmas import make_env
    from vmas.scenarios import balance

    class Scenario(balance.Scenario):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            self.age = torch.zeros(self.world.batch_dim)

        def post_step(self):
            self.age += 1

        def info(self, agent):
            return {"age": self.age, "old": self.age > 2}

    def make(num_envs, device):
        return make_env(Scenario(), num_envs, device)

    trainer = partial(small_trainer, make, "env.max_steps=3", "rollout.length=3")
    assert finals(run(trainer("env.metrics=[age,old]"), 1)[0]) == {"age": 3, "old": 1}
    with pytest.warns(MappoWarning, match="no 'won'. Their keys: 'age', 'old'"):
        trainer("env.metrics=[won]")


def test_nothing_is_read_back_for_them():
    trainer = small_trainer("mappo/navigation", "env.kwargs.max_cycles=3")
    run(trainer, 1)
    with Launches() as counted:
        (metrics,) = run(trainer, 1)
    assert finals(metrics).keys() == {"distance", "success"} and counted.waits == 0


def test_the_command_prints_them(capfd):
    trained(f"env.id={__name__}:Battle", steps(1))
    words = ["eval", "run", "--episodes=2"]
    assert main([*words, "--json"]) == 0 and json.loads(capfd.readouterr().out)["final"] == {}
    assert main([*words, "--json", "env.metrics=[battle_won,t]"]) == 0
    assert json.loads(capfd.readouterr().out)["final"] == {"battle_won": 1, "t": 5}
    assert main([*words, "env.metrics=[battle_won]"]) == 0
    assert capfd.readouterr().out.split()[-3:] == ["battle_won", "1", "0.2"]

"""A league whose pool holds partners."""

import pytest
import torch
from gymnasium.spaces import Discrete

import mappo
from tests.support.small_tasks import Task, group, numbers
from tests.support.trainers import small_trainer
from tests.support.updates import run

pytestmark = pytest.mark.filterwarnings("error::mappo.errors.MappoWarning")
POOL = {"league.past": 1, "league.partners": True, "league.size": 0, "league.others.dice": "random"}


class Gift(Task):
    """Action 1 pays the other agent 1, and costs its own agent 0.2."""

    spec = mappo.EnvSpec(group("agent", 2, numbers(1), Discrete(2)))

    def observe(self):
        return {"agent": self.each(self.age)[..., None]}

    def pay(self, actions):
        return {"agent": actions["agent"].flip(1) - 0.2 * actions["agent"]}


@pytest.mark.parametrize(("reward", "gives"), [("team", 1), ("individual", 0)])
def test_a_team_shares_its_partners_reward_while_the_logs_hold_the_learners_own(reward, gives):
    keys = {"env.reward": reward, "env.teams": {"all": ["*"]}, "rollout.envs": 64, "ppo.lr": 0.05}
    metrics = run(trainer := small_trainer(Gift, POOL, keys), 8)[-1]
    chosen = trainer.policy.act_batch({"agent": torch.zeros(1, 2, 1)}, deterministic=True)
    assert chosen["agent"].tolist() == [[gives] * 2]
    assert metrics["step_reward/agent"] == pytest.approx(0.5 - 0.2 * gives, abs=0.07)
    assert metrics["league/with/dice"] == pytest.approx(0.8 * (gives + 0.5) / 2, abs=0.05)
    assert "league/rating" not in metrics


class Giver:
    """Gives at every step of its episode, provided that it is shown no other one."""

    age = -1

    def __call__(self, observation):
        self.age += 1
        return int(observation[0] == self.age)


def miser(observation):
    return 0


def test_several_partners_play_at_once_and_each_is_credited_with_its_own_games():
    others = {"giver": f"{__name__}:Giver", "miser": f"{__name__}:miser"}
    keys = {"league.others": others, "rollout.envs": 37, "rollout.length": 3, "ppo.lr": 1e-9}
    trainer = small_trainer(Gift, POOL, keys, {"env.kwargs.length": 3})
    for metrics in run(trainer, 3):
        gap = metrics["league/with/giver"] - metrics["league/with/miser"]
        assert gap == pytest.approx(3 * 0.8 / 2, abs=0.4)


def test_snapshots_serve_as_partners_for_a_team_of_three():
    keys = {"league.past": 0.5, "league.partners": True, "env.kwargs.max_cycles": 2}
    metrics = run(small_trainer("mappo/spread", keys, {"league.every_steps": 32}), 4)[-1]
    assert metrics["league/snapshots"] == 4 and metrics["league/return/agent_2"] < 0


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"league.partners": True}, "league.partners needs a league"),
        (POOL | {"league.partners": False}, "league.size=0 leaves no snapshots"),
        (POOL | {"league.sampling": "hard"}, "Nobody loses to a partner"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(keys, message):
    with pytest.raises(mappo.UsageError, match=message):
        small_trainer(Gift, keys)

import pytest

from mappo import Callback, MappoWarning
from tests.support.small_envs import Counting
from tests.support.small_tasks import Constant
from tests.support.trainers import small_trainer

SIZES = ("rollout.envs=2", "rollout.length=5", "rollout.workers=0", "steps=40")


class Hinting(Counting):
    """Agent i is paid i + 1, and its hint is 10 times that."""

    def step(self, actions):
        return *super().step(actions)[:4], {"hint": {"agent_0": 10, "agent_1": 20}}


class Rewards(Callback):
    def __init__(self):
        self.seen = []

    def on_rollout(self, trainer, rollout):
        self.seen.append(rollout.outcomes["agent"].reward.mean((0, 1)).tolist())


@pytest.mark.parametrize(
    ("until", "shares"), [("0.5", [1, 0.5, 0, 0]), ("1", [1, 0.75, 0.5, 0.25]), ("null", [1] * 4)]
)
def test_shaping_fades_from_the_rewards_and_stays_out_of_the_return(until, shares):
    words, rewards = ("env.shaping.hint=0.4", f"env.shaping_until={until}"), Rewards()
    logged = list(small_trainer(Hinting, *SIZES, *words, callbacks=rewards))
    assert rewards.seen == [[1 + 4 * share, 2 + 8 * share] for share in shares]
    assert [metrics["shaping_share"] for metrics in logged] == shares
    assert [metrics["return/agent"] for metrics in logged] == [5 * 1.5] * 4


def test_a_key_that_never_comes_is_named():
    with pytest.warns(MappoWarning, match="'hint' has not come"):
        list(small_trainer(Constant, *SIZES, "env.shaping.hint=1"))

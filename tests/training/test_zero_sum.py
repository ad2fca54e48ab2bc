import warnings

import pytest

import mappo
from mappo.cli.summary import overview
from mappo.spec import cancel_out
from tests.support.contests import Duel
from tests.support.trainers import default_trainer


class Declared(Duel):
    zero_sum = False


SMALL = {"rollout.envs": 4, "rollout.workers": 0}


@pytest.mark.parametrize(
    ("env", "settings", "entropy", "advised"),
    [
        (Duel, {}, 0.05, True),
        ("open_spiel/matrix_mp", {}, 0.05, True),
        (Duel, {"ppo.magnet": 0.2}, 0.05, False),
        ("open_spiel/goofspiel", {}, 0.05, True),  # it pays only at its end, but declares it
        (Declared, {}, 0.01, False),
        ("mappo/tag", {}, 0.01, False),
    ],
)
def test_the_defaults_and_the_banner_notice_it(env, settings, entropy, advised):
    with default_trainer(env, SMALL, settings) as trainer:
        assert trainer.config.ppo.entropy == entropy
        assert ("zero-sum" in dict(overview(trainer.parts))) == advised


def test_a_game_that_pays_late_is_noticed_once_when_it_does():
    class Late(Duel):
        length = 12

        def pay(self, actions):
            return {"agent": super().pay(actions)["agent"] * (self.age == 11)[:, None]}

    with default_trainer(Late, SMALL) as trainer, warnings.catch_warnings():
        warnings.simplefilter("error", mappo.MappoWarning)
        trainer.step()
        with pytest.warns(mappo.MappoWarning, match="sum to zero.*ppo.magnet"):
            trainer.step()
        trainer.step()


def test_rewards_cancel_out_only_if_some_are_paid_and_all_balance():
    assert cancel_out([[0, 0, 0], [0.1, 0.2, -0.3]])
    assert not cancel_out([[0, 0]]) and not cancel_out([[1, -1], [1, 0]])

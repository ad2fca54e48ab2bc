import pytest

from mappo import Config
from mappo.algorithm.schedules import scheduled
from tests.support.small_tasks import Match
from tests.support.trainers import small_trainer
from tests.support.updates import run, weights


@pytest.mark.parametrize(
    ("kind", "shares"),
    [
        ("constant", [1, 1, 1, 1]),
        ("linear", [1, 0.7, 0.1, 0.1]),
        ("cosine", [1, 0.775, 0.1, 0.1]),
    ],
)
def test_rates_at_the_start_a_third_the_end_and_past_it(kind, shares):
    keys = {"lr": 2, "critic_lr": 4, "lr_schedule": kind, "lr_final": 0.1}
    keys |= {"entropy": 0.3, "entropy_final": 0, "magnet": 3, "magnet_grows": True}
    keys = Config(ppo=keys).ppo
    rates = [scheduled(keys, progress) for progress in (0, 1 / 3, 1, 7)]
    assert [r.lr / 2 for r in rates] == pytest.approx(shares)
    assert [r.critic_lr / 4 for r in rates] == pytest.approx(shares)
    assert [r.entropy for r in rates] == pytest.approx([0.3, 0.2, 0, 0])
    assert [r.magnet for r in rates] == pytest.approx([0, 1, 3, 3])


def test_the_optimisers_follow_schedule_steps():
    keys = {"steps": 10**6, "schedule_steps": 64, "ppo.lr_schedule": "linear", "ppo.epochs": 1}
    trainer = small_trainer(Match, keys, {"ppo.lr_final": 0.001, "ppo.critic_lr": 0.05})
    networks = trainer.networks.players, trainer.networks.critic

    def largest_moves():
        before = [weights(network) for network in networks]
        (metrics,) = run(trainer, 1)
        return metrics["lr"], *(
            (weights(n) - old).abs().max().item() for n, old in zip(networks, before, strict=True)
        )

    assert largest_moves() == pytest.approx((0.01, 0.01, 0.05), rel=0.01)  # Adam's first step is lr
    assert largest_moves()[0] == pytest.approx(0.005005)
    assert largest_moves() == pytest.approx((1e-5, 1e-5, 5e-5), rel=0.2)

import json

import pytest
import torch

import mappo
from tests.support.small_envs import Counting
from tests.support.small_tasks import Churn, Match
from tests.support.trainers import small_trainer
from tests.support.updates import collect, final, run, weights

LEARNING = {"rollout.envs": 32, "ppo.epochs": 4}


def test_hooks_run_in_order_and_can_log_and_stop():
    events = []

    class Watcher(mappo.Callback):
        def on_start(self, trainer):
            events.append("start")

        def on_rollout(self, trainer, rollout):
            events.append(tuple(rollout.done.shape))

        def on_update(self, trainer, metrics):
            events.append(metrics["env_steps"])
            metrics["mine"] = torch.tensor(7.0)

        def on_end(self, trainer):
            events.append("end")

    def stop(trainer, metrics):
        if trainer.env_steps >= 64:
            trainer.stop()

    trainer = small_trainer(Match, callbacks=[Watcher(), stop])
    assert [metrics["env_steps"] for metrics in trainer] == [32, 64]
    assert events == ["start", (8, 4), 32, (8, 4), 64, "end"]
    lines = (trainer.run_dir / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["mine"] for line in lines] == [7, 7]


def test_changed_rewards_are_learned_from_but_not_logged():
    class Contrary(mappo.Callback):
        def on_rollout(self, trainer, rollout):
            rollout.outcomes["agent"].reward.neg_()

    history = list(small_trainer(Match, LEARNING, {"steps": 256 * 12}, callbacks=Contrary()))
    assert 0 <= final(history, "return/agent") < 0.1


def test_an_actor_term_is_minimised():
    class PreferTwo(mappo.Callback):
        def actor_loss(self, batch):
            return -20 * batch.distribution.outputs.log_softmax(-1)[..., 2]

    trainer = small_trainer(Match, LEARNING, callbacks=[PreferTwo()])
    run(trainer, 8)
    assert (collect(trainer).decisions["agent"].action.discrete == 2).float().mean() > 0.9


def test_a_critic_term_is_minimised():
    class Pull(mappo.Callback):
        def critic_loss(self, batch):
            return 100 * (batch.value - 3).square()

    keys = {"ppo.normalize_values": False, "ppo.epochs": 20}
    trainer = small_trainer(Match, keys, callbacks=[Pull()])
    run(trainer, 5)
    assert collect(trainer).values["agent"].mean() == pytest.approx(3, abs=0.2)


def test_a_term_per_row_is_averaged_over_the_mask_like_a_scalar():
    def trained(term):
        callback = type("Term", (mappo.Callback,), {"actor_loss": lambda _, batch: term(batch)})
        trainer = small_trainer(Churn, {"ppo.adam_eps": 10, "ppo.lr": 1}, callbacks=[callback()])
        run(trainer, 1)
        return weights(trainer.networks)

    per_row = trained(lambda batch: batch.log_prob.square())
    torch.testing.assert_close(per_row, trained(lambda x: x.log_prob[x.mask].square().mean()))
    assert not torch.allclose(per_row, trained(lambda batch: None), atol=1e-3)


def test_a_term_of_the_wrong_shape_is_explained():
    class Wrong(mappo.Callback):
        def actor_loss(self, batch):
            return batch.log_prob.flatten()

    with pytest.raises(mappo.UsageError, match=r"Wrong.actor_loss returned \[64\].*\[T, B, A\]"):
        run(small_trainer(Match, callbacks=[Wrong()]), 1)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([mappo.Callback], r"write Callback\(\)"),
        (mappo.Callback, r"write Callback\(\)"),
        ([3], "neither a mappo.Callback nor a function"),
    ],
)
def test_what_is_not_a_callback_is_refused(callbacks, message):
    with pytest.raises(mappo.UsageError, match=message):
        small_trainer(Match, callbacks=callbacks)


def test_info_metrics_are_averaged_over_the_steps_that_report_them():
    class Reporting(Counting):
        def info(self, agent):
            return {"score": self.t * self.reward(agent)} if self.t in (2, 5) else {}

    history = run(small_trainer(Reporting, {"env.metrics": ["score"], "rollout.length": 5}), 2)
    assert [metrics["info/score"] for metrics in history] == [(3 + 7.5) / 2] * 2

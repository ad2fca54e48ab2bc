"""A callback's policy loss, advantages, extras and value heads."""

import pytest
import torch

import mappo
from tests.support.capture import TapeRecorder
from tests.support.small_tasks import Churn, Constant, Match
from tests.support.trainers import RAW, default_trainer, small_trainer
from tests.support.updates import Passes, copied, final, run, weights

UNEVEN = {"model.memory": "gru", "model.chunk": 3, "ppo.minibatches": 5, "ppo.block_steps": 6}


class Clipped(mappo.Callback):
    def policy_loss(self, batch):
        ratio = (batch.log_prob - batch.old_log_prob).exp()
        return -torch.minimum(ratio * batch.advantage, ratio.clamp(0.8, 1.2) * batch.advantage)


@pytest.mark.parametrize("settings", [{}, UNEVEN], ids=["mlp", "gru"])
@pytest.mark.parametrize("make", [small_trainer, default_trainer])
def test_the_surrogate_written_as_a_callback_gives_the_built_in_weights(make, settings):
    settings = settings | {"rollout.envs": 4, "ppo.epochs": 3, "ppo.lr": 0.02, "replay": "off"}
    own, built_in = (make(Churn, settings, callbacks=x) for x in ([Clipped()], []))
    before = weights(own.networks)
    (mine,), (theirs,) = run(own, 1), run(built_in, 1)
    assert theirs["clip_fraction/tank"] > 0 and (weights(own.networks) - before).abs().max() > 0.01
    torch.testing.assert_close(weights(own.networks), weights(built_in.networks), atol=1e-4, rtol=0)
    assert mine["policy_loss/tank"] == pytest.approx(theirs["policy_loss/tank"], abs=1e-4)


def test_a_policy_loss_replaces_the_surrogate_for_the_groups_that_it_answers_for():
    class ScoutsRest(mappo.Callback):
        def policy_loss(self, batch):
            return 0 * batch.log_prob if batch.group == "scout" else None

    trainer = small_trainer(Churn, {"ppo.entropy": 0}, callbacks=ScoutsRest())
    before = {name: weights(x) for name, x in trainer.networks.players.items()}
    run(trainer, 1)
    still = {k: torch.equal(weights(x), before[k]) for k, x in trainer.networks.players.items()}
    assert still == {"scout": True, "tank": False}


def test_a_pass_has_the_memory_and_the_hidden_layer_that_made_its_outputs():
    class Check(mappo.Callback):
        calls = 0

        def actor_loss(self, batch):
            self.calls += 1
            outputs, _ = batch.actor(batch.inputs, batch.memory)
            torch.testing.assert_close(outputs, batch.distribution.outputs)
            torch.testing.assert_close(batch.actor.head(batch.hidden), outputs)
            assert batch.hidden.requires_grad

    run(small_trainer(Churn, UNEVEN, callbacks=(check := Check())), 1)
    assert check.calls


def test_extras_follow_their_rows_through_chunks_and_minibatches():
    class Stamps(Passes):
        def on_rollout(self, trainer, rollout):
            for name, group in rollout.inputs.groups.items():
                rollout.extras[name]["features"] = group.features.clone()

        def on_advantages(self, trainer, batch):
            for name, advantage in batch.advantages.items():
                batch.rollout.extras[name]["advantage"] = advantage

    with small_trainer(Churn, UNEVEN, RAW, callbacks=(seen := Stamps())) as trainer:
        trainer.step()
    for name in ("scout", "tank"):
        assert len(seen.actor[name]) > 10
        for batch in seen.actor[name]:
            assert torch.equal(batch.extras["features"], batch.inputs.features)
            assert torch.equal(batch.extras["advantage"], batch.advantage)
        for batch in seen.critic[name]:
            assert torch.equal(batch.extras["features"], batch.inputs.groups[name].features)


def test_changed_advantages_and_targets_are_learned_from():
    class Contrary(mappo.Callback):
        def on_advantages(self, trainer, batch):
            batch.advantages["agent"].neg_()
            batch.targets["agent"] = torch.full_like(batch.targets["agent"], 7.0)
            self.values = batch.values["agent"]

    settings = {"rollout.envs": 32, "ppo.epochs": 4, "steps": 256 * 12}
    history = list(small_trainer(Match, settings, callbacks=(contrary := Contrary())))
    assert final(history, "return/agent") < 0.1
    assert contrary.values.mean() == pytest.approx(7, abs=0.3)


class Costs(mappo.Callback):
    value_heads = ("cost",)

    def on_rollout(self, trainer, rollout):
        for name, outcome in rollout.outcomes.items():
            rollout.extras[name]["cost"] = -3 * outcome.reward

    def on_advantages(self, trainer, batch):
        self.batch = copied(batch)


def test_a_value_head_learns_the_discounted_sum_of_its_extra():
    def endless(num_envs, device):
        return Constant(num_envs, device, terminates=False)

    settings = {"ppo.gamma": 0.5, "ppo.epochs": 4, "steps": 32 * 30}
    history = list(small_trainer(endless, settings, callbacks=(costs := Costs())))
    assert costs.batch.values["agent"].mean() == pytest.approx(2, rel=0.03)
    assert costs.batch.values["agent/cost"].mean() == pytest.approx(-6, rel=0.03)
    assert {"value_loss/agent/cost", "explained_variance/agent/cost"} <= history[-1].keys()


def test_a_value_head_with_the_critics_weights_and_rewards_has_its_advantages():
    class Twin(Costs):
        def on_start(self, trainer):
            networks = trainer.networks
            networks.value_heads["cost"].load_state_dict(networks.critic.state_dict())

        def on_rollout(self, trainer, rollout):
            for name, outcome in rollout.outcomes.items():
                rollout.extras[name]["cost"] = outcome.reward

    with small_trainer(Churn, UNEVEN, callbacks=(twin := Twin())) as trainer:
        trainer.step(), trainer.step()
    for name in ("scout", "tank"):
        advantages = twin.batch.advantages
        torch.testing.assert_close(advantages[f"{name}/cost"], advantages[name])


@pytest.mark.filterwarnings("error::mappo.MappoWarning")
def test_a_graph_of_the_update_reads_each_rollouts_extras():
    class Weighed(mappo.Callback):
        value_heads, on_rollout = Costs.value_heads, Costs.on_rollout

        def actor_loss(self, batch):
            return batch.log_prob * batch.extras["cost"]

    settings = {"replay": "all", "env.kwargs.max_cycles": 8, "steps": 32 * 6}
    replayed, eager = (small_trainer("mappo/spread", settings, callbacks=Weighed()) for _ in "ab")
    replayed.loop.replay_graphs(recorder := TapeRecorder())
    replayed.train(progress=False), eager.train(progress=False)
    assert recorder.graphs == 2
    assert torch.equal(weights(replayed.networks), weights(eager.networks))


def hook(name, function, **attributes):
    return type("Own", (mappo.Callback,), {name: function} | attributes)()


def put(mapping, key, value):
    mapping[key] = value


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (hook("policy_loss", lambda _, b: b.log_prob.mean()), r"returned \[\]. Return the loss of"),
        ([Clipped(), Clipped()], "each gave a policy loss"),
        (hook("on_rollout", lambda _, t, r: put(r.extras, "x", {})), "'x', which is no group"),
        (
            hook("on_rollout", lambda _, t, r: put(r.extras["agent"], "x", r.done)),
            r"\['x'\] is \[8, 4\]. Give a tensor whose first axes are \[T, B, A\] = \[8, 4, 2\]",
        ),
        (
            hook("on_advantages", lambda _, t, b: put(b.advantages, "agent", 1.0)),
            r"left batch.advantages\['agent'\] as a float",
        ),
        (hook("on_advantages", lambda _, t, b: put(b.targets, "x", 1)), r"Keep \['agent'\]"),
        (hook("value_heads", ["cost"]), r"is missing. Take it from .* env.signals=\[cost\]"),
        (hook("value_heads", ["a/b"]), "must be a list of names"),
    ],
)
def test_misuse_is_explained(callbacks, message):
    with pytest.raises(mappo.UsageError, match=message):
        small_trainer(Match, callbacks=callbacks).step()

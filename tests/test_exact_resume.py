"""With every feature, a run that was stopped and went on is the run that never stopped."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import mappo
from mappo_envs import Tag
from tests.support.stored import assert_same_state, bits, rows
from tests.support.trainers import UPDATE, steps, tiny, trained

UPDATES, BEST = 6, "checkpoints/best.safetensors"
GROUPS = "groups={lead: [adversary_0], pack: [adversary_1, adversary_2], agent: [agent_0]}"
TAG = (f"env.id={__name__}:Chase", GROUPS)
ctrl_c = []  # (update, place). It lies outside the callback, whose attributes are rolled back.


class Chase(Tag):
    """Short episodes, a signal, and a stake that a curriculum can raise."""

    stake = 1.0

    def __init__(self, num_envs, device):
        super().__init__(num_envs, device, num_obstacles=0, max_cycles=5)

    def raise_stake(self, more):
        self.stake += more

    def step(self, actions):
        step = super().step(actions)
        gap = self.world.agent_distance[3, :3].amin(0)[:, None]
        step.outcomes["agent"].reward.add_(self.stake * gap)
        step.outcomes["adversary"].reward.sub_(self.stake * gap)
        signals = {name: {"gap": gap.expand_as(x.reward)} for name, x in step.outcomes.items()}
        return replace(step, signals=signals)


class PredictReward(mappo.Callback):
    """Parameters from the constructor and from `on_start`, one of them in `eval()` mode."""

    def __init__(self):
        self.scale = nn.Parameter(torch.ones(()))

    def on_start(self, trainer):
        self.head = nn.Linear(trainer.networks.players["agent"].actor.head.in_features, 1).eval()

    def on_rollout(self, trainer, rollout):
        rollout.extras["agent"]["paid"] = rollout.outcomes["agent"].reward

    def actor_loss(self, batch):
        if batch.group == "agent":
            return (self.scale * self.head(batch.hidden)[..., 0] - batch.extras["paid"]).square()


class Curiosity(mappo.Callback):
    """A `state_dict` with a count, a random stream, a network and its optimiser."""

    def __init__(self):
        self.seen, self.rng, self.model = 0, np.random.default_rng(0), nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.1)

    def on_rollout(self, trainer, rollout):
        reward = rollout.outcomes["agent"].reward
        error = (self.model(reward[..., None])[..., 0] - 1).square()
        self.optimizer.zero_grad()
        error.mean().backward()
        self.optimizer.step()
        self.seen += 1
        reward.add_(error.detach() * self.rng.random() / self.seen)

    def state_dict(self):
        parts = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return parts | {"seen": self.seen, "rng": self.rng.bit_generator.state}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.seen, self.rng.bit_generator.state = state["seen"], state["rng"]


class FadingBonus(mappo.Callback):
    """Plain attributes and no `state_dict`. One of them first appears during the run."""

    def __init__(self):
        self.updates, self.means, self.level = 0, [], torch.ones(())

    def on_rollout(self, trainer, rollout):
        reward = rollout.outcomes["agent"].reward
        self.updates += 1
        self.means.append(float(reward.mean()))
        self.level.mul_(0.5)
        self.highest = max(getattr(self, "highest", 0.0), float(reward.max()))
        reward.add_(1 / self.updates + sum(self.means) + self.level + self.highest)


class Noise(mappo.Callback):
    """Draws from the global streams."""

    def on_rollout(self, trainer, rollout):
        reward = rollout.outcomes["agent"].reward
        reward.add_(torch.randn_like(reward) + np.random.rand())


class CostCritic(mappo.Callback):
    value_heads = ("cost",)

    def on_rollout(self, trainer, rollout):
        for group, decision in rollout.decisions.items():
            rollout.extras[group]["cost"] = -decision.log_prob

    def on_advantages(self, trainer, batch):
        if "agent" in batch.advantages:
            batch.advantages["agent"] -= 0.1 * batch.advantages["agent/cost"]


class Curriculum(mappo.Callback):
    def on_rollout(self, trainer, rollout):
        if trainer.env_steps == UPDATE:
            trainer.envs.set_attr("stake", 2.0)
        trainer.envs.call("raise_stake", 0.25)

    def on_update(self, trainer, metrics):
        metrics["stake"] = trainer.envs.get_attr("stake")[0]


class TakeTurns(mappo.Callback):
    def on_rollout(self, trainer, rollout):
        player = trainer.networks.players["lead"]
        player.frozen = not player.frozen


class PressesStop(mappo.Callback):
    def on_rollout(self, trainer, rollout):
        press(trainer.env_steps // UPDATE + 1, "rollout")

    def on_update(self, trainer, metrics):
        press(metrics["env_steps"] // UPDATE, "end")


class PressesStopInEpoch(PressesStop):
    """It has a loss, which keeps the update from being replayed."""

    def on_advantages(self, trainer, batch):
        self.update, self.calls = trainer.env_steps // UPDATE + 1, 0

    def critic_loss(self, batch):
        self.calls += batch.group == "agent"
        if self.calls == 2:  # the first minibatch has moved the weights
            press(self.update, "epoch")


def press(update, place):
    if (update, place) in ctrl_c:
        ctrl_c.remove((update, place))
        raise KeyboardInterrupt


def callback(kind):
    return f"callbacks.{kind.__name__}.id={__name__}:{kind.__name__}"


FEATURES = {
    "the defaults": (),
    "memory and keys per group": (
        *("model.memory=gru", "model.memory_size=8", "model.chunk=3"),
        *("model.previous_action=true", "model.previous_reward=true"),
        *("per_group.agent.ppo.lr=0.01", "per_group.lead.model.memory=lstm"),
    ),
    "a league and fixed players": (
        *("league.past=0.5", "league.size=3", f"league.every_steps={UPDATE}"),
        *("league.sampling=hard", "league.others.noise=random", "league.others.rival=rival"),
        "fixed.pack=rival",
    ),
    "HAPPO, a magnet, a KL penalty and shaping": (
        *("ppo.order=sequential", "ppo.magnet=0.5", "ppo.magnet_every=2"),
        *("ppo.kl_penalty=0.1", "ppo.entropy_final=0", "ppo.lr_kl=1e-5"),
        *("env.shaping.gap=0.5", "env.shaping_until=1"),
    ),
    "frozen groups and evaluation": (
        *("per_group.lead.frozen=true", callback(TakeTurns)),
        *(f"eval.every_steps={2 * UPDATE}", "eval.episodes=2", "eval.sample=true"),
    ),
    "callbacks": tuple(
        map(callback, (CostCritic, PredictReward, Curiosity, FadingBonus, Noise, Curriculum))
    ),
}
EVERYTHING = tuple(word for words in FEATURES.values() for word in words)


def check(words, stops):
    """Each list of stops gives two runs: one is resumed, and one is told to `train()` again."""
    if any(word.endswith("=rival") for word in words):
        trained(*TAG, steps(1), "model.memory=gru", "model.memory_size=4", "run_dir=rival")
    words = (*TAG, steps(UPDATES), "checkpoint.every_seconds=0", *words)
    trained(*words, "run_dir=whole")
    assert len(rows("whole")) == UPDATES

    for run in ("resumed", "again"):
        ctrl_c[:] = stops
        trainer = mappo.Trainer(tiny(*words, f"run_dir={run}"))
        for _ in stops:
            with pytest.raises(KeyboardInterrupt):
                trainer.train(progress=False)
            if run == "resumed":
                trainer = mappo.Trainer.resume(run)
        trainer.train(progress=False)
        assert_same_state(run, "whole")
        assert bits(f"{run}/{BEST}") == bits(f"whole/{BEST}")


@pytest.mark.parametrize("features", FEATURES)
def test_a_few_features_at_a_time(features):
    check((*FEATURES[features], callback(PressesStop)), [(4, "end")])


def test_all_features_at_once_with_a_stop_at_each_place_of_an_update():
    stops = [(1, "epoch"), (2, "rollout"), (3, "epoch"), (3, "end"), (UPDATES, "end")]
    check((*EVERYTHING, callback(PressesStopInEpoch)), stops)

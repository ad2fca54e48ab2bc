"""A task whose episodes all start alike, so that its first observations have no spread."""

from math import inf

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box

import mappo


class Wanders(gymnasium.Env):
    action_space = Box(-1, 1, (4,))

    def __init__(self, shape, stride, blur):
        self.observation_space, self.stride, self.blur = Box(-inf, inf, shape), stride, blur

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = -70 + self.blur * self.np_random.normal(size=self.observation_space.shape)
        return np.float32(self.x), {}

    def step(self, action):
        self.x += self.stride * self.np_random.normal(1, 1, self.x.shape)
        return np.float32(self.x), float(action[0]), False, False, {}


class Keeps(mappo.Callback):
    def on_rollout(self, trainer, rollout):
        inputs, player = rollout.inputs.groups["agent"], trainer.networks.players["agent"]
        grids = player.featurizer.grids
        self.read = (grids[0](inputs.observation) if grids else inputs.features).clone()
        now = player(inputs, None)[0].log_prob(rollout.decisions["agent"].action)
        self.drift = float((now.detach() - rollout.decisions["agent"].log_prob).abs().max())


@pytest.mark.parametrize(
    ("shape", "stride", "blur", "drift"),
    [((24,), 30, 0, 1e-5), ((24,), -0.2, 0.001, 1e-5), ((16, 16), 500, 0, 0.2)],
)
def test_the_first_rollout_is_read_at_unit_scale(shape, stride, blur, drift):
    config = mappo.Config(seed=3, device="cpu", rollout={"envs": 8, "length": 32, "workers": 0})
    keeps = Keeps()
    with mappo.Trainer(config, env=lambda: Wanders(shape, stride, blur), callbacks=[keeps]) as run:
        run.step()
    assert (keeps.read.abs() >= 10).float().mean() < 0.01
    assert 0.7 < keeps.read.square().mean().sqrt() < 2.5
    assert keeps.drift < drift

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary

from mappo import EnvSpec
from mappo.models.features import Featurizer
from tests.support.small_tasks import Task, group
from tests.support.trainers import small_trainer
from tests.support.updates import collect, final, run


def test_numbers_are_standardised_and_categories_are_one_hot():
    featurizer = Featurizer(Dict(a=Discrete(2, start=4), b=Box(0, 9, ()), c=MultiBinary(1)), True)
    tree = {"a": [4, 5, -7], "b": [1.0, 5.0, np.nan], "c": [[1], [0], [1]]}
    tree = {key: torch.tensor(values) for key, values in tree.items()}
    observed = torch.tensor([True, True, False])
    featurizer.update(tree, observed)
    assert featurizer(tree, observed).tolist() == [[-1, 1, 1, 0], [1, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("shape", "channels_first"),
    [
        ((3, 9, 9), (3, 9, 9)),
        ((9, 9, 3), (3, 9, 9)),
        ((3, 3, 5), (5, 3, 3)),
        ((6, 7, 2), (2, 6, 7)),
        ((2, 6, 7), (2, 6, 7)),
        ((20, 16), (1, 20, 16)),
        ((4, 8, 8, 3), (12, 8, 8)),
        ((280, 480, 3), (3, 70, 120)),
    ],
)
def test_a_grids_channels_are_found(shape, channels_first):
    (grid,) = Featurizer(Box(0, 255, shape, np.uint8), False).grids
    assert torch.equal(
        grid(torch.full((2, 1, *shape), 255, dtype=torch.uint8)), torch.ones(2, *channels_first)
    )


def test_channels_first_and_last_give_one_picture():
    pictures, seen = torch.rand(6, 2, 4, 5) * torch.tensor([1, 100])[:, None, None], []
    for x, layout in ((pictures, "first"), (pictures.permute(0, 2, 3, 1), "last")):
        featurizer = Featurizer(Box(0, 100, x.shape[1:]), True, {"all": f"channels_{layout}"})
        featurizer.update(x, torch.ones(6, dtype=torch.bool))
        seen.append(featurizer.grids[0](x))
    variance, mean = torch.var_mean(pictures, (0, 2, 3), correction=0, keepdim=True)
    torch.testing.assert_close(seen, [(pictures - mean) / variance.sqrt()] * 2)


def test_a_large_picture_is_averaged_down_without_its_odd_edges():
    pictures = torch.randint(256, (2, 263, 131, 3), dtype=torch.uint8)
    (grid,) = Featurizer(Box(0, 255, pictures.shape[1:], np.uint8), False).grids
    expected = torch.nn.functional.avg_pool2d(pictures.permute(0, 3, 1, 2) / 255, 3)
    torch.testing.assert_close(grid(pictures), expected)


def test_a_sample_of_large_grids_covers_every_agent(monkeypatch):
    monkeypatch.setattr("mappo.models.features.GRID_SAMPLE", 9 * 50)
    featurizer = Featurizer(Box(0, 1, (3, 3, 1)), True)
    x = torch.tensor([0.0, 1.0])[:, None, None, None].expand(10, 10, 2, 3, 3, 1)
    featurizer.update(x, torch.ones(10, 10, 2, dtype=torch.bool))
    assert featurizer.grids[0].moments.mean.item() == pytest.approx(0.5, abs=0.1)


class Lamp(Task):
    """The first or the second half of the picture's numbers is lit. Saying which pays 1."""

    def __init__(self, num_envs, device, shape, dtype):
        super().__init__(num_envs, device, shape=shape, dtype=getattr(torch, dtype))
        space = Box(0, 255, shape, dtype)
        self.spec = EnvSpec(group("agent", 2, space, Discrete(2)), space)

    def observe(self):
        self.lit = self.random(2) < 0.5
        half = torch.linspace(0, 1, int(np.prod(self.shape))) > 0.5
        self.seen = (200 * (half == self.lit[..., None])).view(-1, 2, *self.shape).to(self.dtype)
        return {"agent": self.seen}

    def state(self):
        return self.seen[:, 0]

    def pay(self, actions):
        return {"agent": actions["agent"] == self.lit}


@pytest.mark.parametrize(
    ("shape", "dtype", "critic"),
    [
        ([3, 10, 10], "uint8", "state"),
        ([10, 10, 3], "float32", "observations"),
        ([1, 2, 1], "int16", "local"),
        ([44, 2, 1], "uint8", "observations"),
    ],
)
def test_the_cnn_learns_from_any_layout(shape, dtype, critic):
    keys = {"env.kwargs": {"shape": shape, "dtype": dtype}, "critic.input": critic}
    trainer = small_trainer(Lamp, keys, {"ppo.lr": 0.003, "model.activation": "relu"})
    assert final(run(trainer, 14), "step_reward/agent") > 0.85
    assert collect(trainer).inputs.groups["agent"].observation.dtype == getattr(torch, dtype)

from copy import deepcopy
from math import nan

import pytest
import torch
from torch import nn

from mappo.algorithm import muon
from mappo.algorithm.losses import adapt_lr_share
from tests.algorithm.test_optimizer import optimizer_of
from tests.support.trainers import small_trainer
from tests.support.updates import final, run, take_step, weights


def direction_of(matrix):
    change = torch.empty_like(matrix)
    muon.write_directions([matrix], [change])
    return change / (0.5 * max(matrix.shape) ** 0.5)


def test_matrices_of_any_shapes_step_together_as_they_do_alone():
    torch.manual_seed(0)
    shapes = [(16, 16), (16, 3), (5, 16), (4, 2, 8), (40, 16), (1, 7)]
    momenta = [torch.randn(shape) * 10**i for i, shape in enumerate(shapes)]
    changes = [torch.empty(shape) for shape in shapes]
    muon.write_directions(momenta, changes)
    for momentum, change in zip(momenta, changes, strict=True):
        x = momentum.flatten(1) / momentum.norm()
        for _ in range(4):
            x = 3.4445 * x - 4.775 * x @ x.T @ x + 2.0315 * x @ x.T @ x @ x.T @ x
        torch.testing.assert_close(
            change.flatten(1), 0.5 * max(x.shape) ** 0.5 * x, atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("shape", [(12, 40), (16, 16), (40, 3)])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_it_keeps_the_singular_vectors_and_levels_the_values(shape, scale):
    torch.manual_seed(0)
    u, _, v = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = torch.logspace(0, -1.5, min(shape))
    inner = u.T @ direction_of(scale * u * values @ v) @ v.T
    torch.testing.assert_close(inner, inner.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < inner.diag().min() <= inner.diag().max() < 1.25


def test_matrices_follow_their_momentum_and_the_rest_follows_adam():
    torch.manual_seed(0)
    layers = [nn.Conv1d(4, 10, 3), nn.Flatten(), nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 2)]
    model = nn.Sequential(*layers)
    start, twin, x = deepcopy(model), deepcopy(model), torch.randn(30, 4, 3)
    for module in (model, twin):
        optimizer = optimizer_of(module.parameters())
        if module is model:
            optimizer.hidden_weights = muon.hidden_weights(model, lambda: model(x))
        take_step(optimizer, module(x).square().sum(), 30, 0.01)
    start(x).square().sum().backward()
    for index, long_side in ((0, 12), (2, 20)):  # one wide and one tall
        direction = direction_of(start[index].weight.grad.flatten(1))
        change = (model[index].weight - start[index].weight).flatten(1)
        expected = -0.01 * 0.5 * long_side**0.5 * direction
        torch.testing.assert_close(change, expected, atol=1e-5, rtol=0)
    assert torch.equal(model[0].bias, twin[0].bias)
    assert torch.equal(weights(model[4]), weights(twin[4]))


@pytest.mark.parametrize(("factor", "rows"), [(0, 0), (0, 4), (nan, 4)])
def test_momentum_does_not_move_a_skipped_step(factor, rows):
    model = nn.Linear(12, 12)
    optimizer, x = optimizer_of(model.parameters(), max_norm=10), torch.randn(4, 12)
    optimizer.hidden_weights = {model.weight}
    take_step(optimizer, model(x).sum(), 4, 0.1)
    before = weights(model)
    take_step(optimizer, model(x).sum() * factor, rows, 0.1)
    assert torch.equal(weights(model), before)


def test_rows_that_have_almost_died_leave_no_denormal_numbers():
    torch.manual_seed(0)
    matrix = torch.randn(16, 16) * torch.logspace(0, -30, 16)[:, None]
    result = direction_of(matrix)
    products = (result @ result.T).abs()
    assert ((products == 0) | (products > torch.finfo(torch.float32).tiny)).all()


def test_hidden_layers_are_told_by_their_place_and_not_by_size_or_order():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.move, self.say, self.unused = (nn.Linear(16, n) for n in (40, 2, 16))
            self.words, self.narrow = nn.Embedding(20, 16), nn.Linear(2, 16)
            self.cell, self.noise = nn.GRUCell(16, 16), nn.Dropout()

        def forward(self):
            x = self.cell(self.noise(self.narrow(torch.ones(1, 2)) + self.words.weight[:1]))
            return torch.cat([self.move(x), self.say(x)], 1)

    model = Model()
    stream = torch.get_rng_state()
    hidden = muon.hidden_weights(model, model)
    names = {name for name, weight in model.named_parameters() if weight in hidden}
    assert names == {"narrow.weight", "cell.weight_ih", "cell.weight_hh"}
    assert torch.equal(torch.get_rng_state(), stream) and model.noise.training


def test_the_share_of_the_learning_rate_follows_the_kl():
    kl = torch.tensor([0.02, 0.03125, 5, 0, 0, 5])
    share = torch.tensor([0.5, 0.5, 0.5, 0.5, 0.9, 0.012])
    expected = torch.tensor([0.5, 0.4, 0.25, 0.6, 1, 0.01])
    torch.testing.assert_close(adapt_lr_share(share, kl, 0.02), expected)


def test_a_rate_that_is_far_too_high_is_brought_down():
    def last_kl(limit):
        settings = {"ppo.optimizer": "muon", "ppo.lr": 0.1, "ppo.epochs": 4, "ppo.lr_kl": limit}
        return final(run(small_trainer("mappo/spread", settings), 12), "kl/agent")

    assert last_kl(0.002) < 0.005 < 0.02 < last_kl(None)

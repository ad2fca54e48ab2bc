from copy import deepcopy
from math import inf, nan

import pytest
import torch
from torch import nn

from mappo.algorithm.optimizer import Optimizer
from tests.support.updates import take_step, weights


def optimizer_of(parameters, eps=1e-5, max_norm=None, decay=0.0):
    optimizer = Optimizer(eps, max_norm, torch.device("cpu"), decay=decay)
    optimizer.follow(parameters)
    return optimizer


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


@pytest.mark.parametrize(("max_norm", "decay"), [(None, 0), (0.5, 0), (1000, 0.3)])
def test_it_is_torchs_adamw_on_the_mean_over_rows(model, max_norm, decay):
    twin = deepcopy(model)
    ours = optimizer_of(model.parameters(), 1e-2, max_norm, decay)
    matrices = {"params": [twin[0].weight, twin[2].weight], "weight_decay": decay}
    biases = {"params": [twin[0].bias, twin[2].bias], "weight_decay": 0}
    theirs = torch.optim.AdamW([matrices, biases], eps=1e-2)
    for step in range(12):
        x, lr = torch.randn(7, 3) * (1 + step), 0.05 / (1 + step)
        ours.gradient_sum += ours.gradient((model(x[:2]) - 1).square().sum(), torch.tensor(2.0))
        norm = take_step(ours, (model(x[2:]) - 1).square().sum(), 5, lr)
        theirs.zero_grad()
        (twin(x) - 1).square().mean().backward()
        expected = nn.utils.clip_grad_norm_(twin.parameters(), max_norm or inf)
        for group in theirs.param_groups:
            group["lr"] = lr
        theirs.step()
        torch.testing.assert_close(norm, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize(("factor", "rows"), [(0, 0), (nan, 4), (inf, 4)])
def test_a_step_with_no_rows_or_a_nan_leaves_no_trace(model, factor, rows):
    twin, x = deepcopy(model), torch.randn(4, 3)
    skipping, plain = (optimizer_of(m.parameters(), 1e-5, 10, decay=0.3) for m in (model, twin))

    def step(optimizer, module, factor=1, rows=4):
        take_step(optimizer, module(x).sum() * factor, rows, 0.1)

    for _ in range(2):
        step(plain, twin)
        step(skipping, model)
        step(skipping, model, factor, rows)
        assert torch.equal(weights(model), weights(twin))
    assert skipping.steps == 2
    assert bool(skipping.non_finite) == (rows > 0)
    assert not plain.non_finite


def test_frozen_and_unused_weights_stay(model):
    model[0].requires_grad_(False)
    unused, before = nn.Parameter(torch.ones(1, 2)), deepcopy(model)
    optimizer = optimizer_of([*model.parameters(), unused], decay=0.3)
    take_step(optimizer, model(torch.ones(3)).sum(), 1, 0.1)
    assert torch.equal(weights(model[0]), weights(before[0]))
    assert unused.tolist() == [[1, 1]]
    assert model[2].bias.item() == pytest.approx(before[2].bias.item() - 0.1, abs=1e-5)


def test_layers_that_thaw_or_sit_out_follow_torchs_adam(model):
    """Torch's Adam leaves a parameter without a gradient alone, and counts each one's steps."""
    model[0].requires_grad_(False)
    twin = deepcopy(model)
    ours, theirs = (
        optimizer_of(model.parameters()),
        torch.optim.Adam(twin.parameters(), 0.05, eps=1e-5),
    )
    for step in range(12):
        x, depth = torch.randn(7, 3), 2 if step in (6, 7) else 3
        for each in (model, twin):
            each[0].requires_grad_(step >= 4)
        ours.follow(model.parameters())
        take_step(ours, model[:depth](x).square().sum(), 1, 0.05)
        theirs.zero_grad()
        twin[:depth](x).square().sum().backward()
        theirs.step()
        torch.testing.assert_close(weights(model), weights(twin))
    assert ours.counts.tolist() == [8, 8, 10, 10]


def test_moments_that_decay_never_become_denormal():
    weight = nn.Parameter(torch.ones(2))
    optimizer, smallest = optimizer_of([weight]), torch.finfo(torch.float32).tiny
    take_step(optimizer, 1e-12 * weight.sum(), 1, 1e-3)
    for _ in range(700):  # the second entry gets no more gradient, as behind a dead ReLU
        take_step(optimizer, weight[0], 1, 1e-3)
        assert all(x == 0 or abs(x) > smallest for x in (optimizer.mean[1], optimizer.square[1]))
    assert optimizer.mean[1] == 0 < optimizer.mean[0]

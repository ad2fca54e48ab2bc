from copy import deepcopy
from math import inf, nan

import pytest
import torch
from torch import nn

from mappo.algorithm.optimizer import Optimizer
from tests.algorithm.training import weights


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))


@pytest.mark.parametrize("max_norm", [None, 0.5, 1000])
def test_it_is_torchs_adam_on_the_mean_over_rows(model, max_norm):
    twin = deepcopy(model)
    ours = Optimizer(model.parameters(), 1e-2, max_norm)
    theirs = torch.optim.Adam(twin.parameters(), eps=1e-2)
    for step in range(12):
        x, lr = torch.randn(7, 3) * (1 + step), 0.05 / (1 + step)
        for part in x.split([2, 5]):
            ours.accumulate(
                ours.gradient((model(part) - 1).square().sum(), torch.tensor(float(len(part))))
            )
        norm = ours.step(lr)
        theirs.zero_grad()
        (twin(x) - 1).square().mean().backward()
        expected = nn.utils.clip_grad_norm_(twin.parameters(), max_norm or inf)
        theirs.param_groups[0]["lr"] = lr
        theirs.step()
        torch.testing.assert_close(norm, expected, rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(weights(model), weights(twin))


@pytest.mark.parametrize(("factor", "rows"), [(0, 0), (nan, 4), (inf, 4)])
def test_a_step_with_no_rows_or_a_nan_leaves_no_trace(model, factor, rows):
    twin, x = deepcopy(model), torch.randn(4, 3)
    skipping, plain = (Optimizer(m.parameters(), 1e-5, 10) for m in (model, twin))

    def step(optimizer, module, factor=1, rows=4):
        optimizer.accumulate(
            optimizer.gradient(module(x).sum() * factor, torch.tensor(float(rows)))
        )
        optimizer.step(0.1)

    for _ in range(2):
        step(plain, twin)
        step(skipping, model)
        step(skipping, model, factor, rows)
        assert torch.equal(weights(model), weights(twin))
    assert skipping.steps == 2
    assert bool(skipping.diverged) == (rows > 0)
    assert not plain.diverged


def test_frozen_and_unused_weights_stay(model):
    model[0].requires_grad_(False)
    unused, before = nn.Parameter(torch.ones(2)), deepcopy(model)
    optimizer = Optimizer([*model.parameters(), unused], 1e-5, None)
    optimizer.accumulate(optimizer.gradient(model(torch.ones(3)).sum(), torch.tensor(1.0)))
    optimizer.step(0.1)
    assert torch.equal(weights(model[0]), weights(before[0]))
    assert unused.tolist() == [1, 1]
    assert model[2].bias.item() == pytest.approx(before[2].bias.item() - 0.1, abs=1e-5)

import pytest
import torch
from torch.distributions import Categorical, Normal, kl_divergence

from mappo.models.distribution import Distribution

LAYOUTS = [([(1, 5)], 0), ([], 3), ([(2, 3), (1, 4), (1, 3)], 2), ([(1, 1)], 0), ([(1, 70)], 1)]


def both(runs, means, masked):
    """Our distribution, the same parts from torch, and the tensors that they are made from."""
    sizes = [size for count, size in runs for _ in range(count)]
    outputs = (3 * torch.randn(4, 3, 2, sum(sizes) + means)).requires_grad_()
    log_std = torch.randn(means, requires_grad=True) if means else None
    logits, mean = outputs.split([sum(sizes), means], -1)
    mask = None
    if masked and sizes:
        mask = torch.cat([torch.arange(n) % 3 == 0 for n in sizes]).expand_as(logits)
        logits = logits.masked_fill(~mask, -1e4)
    parts = [Categorical(logits=part) for part in (logits.split(sizes, -1) if sizes else ())]
    parts += [Normal(mean[..., i], log_std[i].exp()) for i in range(means)]
    sources = [outputs, log_std] if means else [outputs]
    return Distribution(outputs, mask, runs, log_std), parts, sources


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(("runs", "means"), LAYOUTS)
def test_values_and_gradients_equal_torchs(runs, means, masked):
    torch.manual_seed(0)
    with torch.no_grad():
        old, old_parts, _ = both(runs, means, masked)
        action = old.sample(None)
    ours, parts, sources = both(runs, means, masked)
    chosen = [
        x for y in (action.discrete, action.continuous) if y is not None for x in y.unbind(-1)
    ]
    got = torch.stack([ours.log_prob(action), ours.entropy(), old.kl(ours)])
    expected = sum(
        torch.stack([part.log_prob(x), part.entropy(), kl_divergence(before, part)])
        for part, before, x in zip(parts, old_parts, chosen, strict=True)
    )
    weight = torch.randn_like(got)
    torch.testing.assert_close(
        *((y, torch.autograd.grad((y * weight).sum(), sources)) for y in (got, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


def test_samples_follow_the_probabilities_and_the_mode_is_legal():
    outputs = torch.tensor([1.0, 2, 50, 7, 1, 3]).log().expand(1, 20_000, 1, 6)
    mask = torch.tensor([1, 1, 0, 1, 1], dtype=torch.bool).expand(1, 20_000, 1, 5)
    distribution = Distribution(outputs, mask, [(1, 3), (1, 2)], torch.tensor([0.5]).log())
    action = distribution.sample(torch.Generator().manual_seed(0))
    first, second = action.discrete.view(-1, 2).T
    joint = (2 * first + second).bincount(minlength=6) / 20_000
    assert joint.tolist() == pytest.approx([7 / 24, 1 / 24, 14 / 24, 2 / 24, 0, 0], abs=0.01)
    assert action.continuous.mean() == pytest.approx(1.0986, abs=0.02)
    assert action.continuous.std() == pytest.approx(0.5, abs=0.02)
    assert distribution.mode().discrete[0, 0, 0].tolist() == [1, 0]


def test_few_legal_among_many_huge_logits():
    torch.manual_seed(0)
    outputs = (100 * torch.randn(1, 100, 3, 1400)).requires_grad_()
    mask = torch.rand(outputs.shape).argsort(-1) < torch.tensor([1, 2, 3])[:, None]
    distribution = Distribution(outputs, mask, [(1, 1400)], None)
    with torch.no_grad():
        action = distribution.sample(None)
    for chosen in (action, distribution.mode()):
        assert mask.gather(-1, chosen.discrete).all()
    entropy = distribution.entropy()
    (entropy + distribution.log_prob(action)).sum().backward()
    assert (entropy >= 0).all() and (entropy <= torch.tensor([1, 2, 3]).log() + 1e-6).all()
    assert outputs.grad.isfinite().all() and not outputs.grad[~mask].any()

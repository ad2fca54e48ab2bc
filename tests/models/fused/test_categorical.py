import pytest
import torch

from mappo.models.distribution import Distribution


@pytest.mark.parametrize(("runs", "means"), [([(1, 5)], 0), ([(2, 3), (1, 4)], 2), ([], 3)])
@pytest.mark.parametrize("scale", [1, 100])
def test_both_at_once_agree_with_each_alone(runs, means, scale):
    torch.manual_seed(0)
    logits = sum(count * size for count, size in runs)
    outputs = (scale * torch.randn(2, 7, 3, logits + means, dtype=torch.float64)).requires_grad_()
    log_std = torch.randn(means, dtype=torch.float64, requires_grad=True) if means else None
    distribution = Distribution(outputs, torch.rand(2, 7, 3, logits) > 0.3, runs, log_std)
    with torch.no_grad():
        action = Distribution(outputs, None, runs, log_std).sample(None)
    fast = torch.stack(distribution.log_prob_and_entropy(action))
    plain = torch.stack([distribution.log_prob(action), distribution.entropy()])
    torch.testing.assert_close(fast, plain)
    leaves, upstream = [outputs, *[log_std] * bool(means)], torch.randn_like(plain)
    gradients = [torch.autograd.grad(y, leaves, upstream, retain_graph=True) for y in (fast, plain)]
    torch.testing.assert_close(*gradients)

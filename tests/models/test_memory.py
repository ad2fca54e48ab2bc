import pytest
import torch
from torch import nn

from mappo import Memory


def with_gradients(outputs, *inputs):
    weight = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(1))
    return outputs, torch.autograd.grad((outputs * weight).sum(), inputs)


@pytest.mark.parametrize(("steps", "rows"), [(9, 6), (2, 1), (1, 3)])
@pytest.mark.parametrize("scale", [1, 30])
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_the_fused_memory_is_the_plain_one(kind, steps, rows, scale):
    torch.manual_seed(0)
    memory = Memory(5, 4, kind, orthogonal=False)
    x = (scale * torch.randn(steps, rows, 5)).requires_grad_()
    start = torch.randn(rows, memory.width, requires_grad=True)
    first, active = torch.rand(steps, rows) < 0.3, torch.rand(steps, rows) < 0.7
    found = []
    for fused in (True, False):
        memory.fused = fused
        both = torch.cat([y.flatten() for y in memory(x, start, first, active)])
        found.append(with_gradients(both, x, start, *memory.parameters()))
    torch.testing.assert_close(*found, atol=1e-5 * scale, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_with_no_resets_it_is_torchs_own(kind):
    torch.manual_seed(0)
    ours, theirs = Memory(5, 4, kind, orthogonal=False), getattr(nn, kind.upper())(5, 4)
    theirs.load_state_dict({f"{k}_l0": x for k, x in ours.cell.state_dict().items()})
    x = torch.randn(7, 3, 2, 5, requires_grad=True)
    start = torch.randn(3, 2, ours.width, requires_grad=True)
    outputs, end = ours(x, start, torch.zeros(7, 3, 2, dtype=torch.bool))
    state = start.view(1, 6, -1)
    expected, state = theirs(x.flatten(1, 2), state if kind == "gru" else state.chunk(2, -1))
    torch.testing.assert_close(
        with_gradients(outputs, x, start, *ours.parameters()),
        with_gradients(expected.view(7, 3, 2, 4), x, start, *theirs.parameters()),
    )
    torch.testing.assert_close(end, torch.cat(list(state), -1).view_as(end))


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_first_forgets_and_an_idle_step_leaves_no_trace(kind):
    torch.manual_seed(0)
    memory, x = Memory(5, 4, kind), torch.randn(6, 1, 5)
    first, active = torch.arange(6)[:, None] == 2, torch.arange(6)[:, None] != 3
    _, end = memory(x, torch.randn(1, memory.width), first, active)
    _, expected = memory(x[[2, 4, 5]], memory.initial(1), torch.zeros(3, 1, dtype=torch.bool))
    torch.testing.assert_close(end, expected)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_fused_memory_has_second_derivatives_and_works_under_torch_func(kind):
    torch.manual_seed(0)
    memory, x = Memory(4, 4, kind), torch.randn(5, 3, 4, requires_grad=True)
    first, found = torch.rand(5, 3) < 0.3, []

    def twice(x):  # so that the second call's inputs depend on the weights
        outputs, moved = memory(*memory(x, memory.initial(3), first), first)
        return outputs.square().sum() + moved.sum()

    for fused in (True, False):
        memory.fused = fused
        slopes = torch.autograd.grad(twice(x), [x, *memory.parameters()], create_graph=True)
        penalty = sum(slope.square().sum() for slope in slopes)
        found.append((torch.autograd.grad(penalty, memory.parameters()), torch.func.grad(twice)(x)))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_a_new_memory_keeps_a_cue_for_tens_of_steps(kind):
    def left_of_the_cue(**span):
        torch.manual_seed(0)
        memory, x = Memory(8, 32, kind, **span), torch.zeros(40, 1, 8)
        x[0] = 1
        outputs, _ = memory(x, memory.initial(1), torch.zeros(40, 1, dtype=torch.bool))
        return outputs[-1].norm() / outputs[0].norm()

    assert left_of_the_cue() > 0.01 > 10 * left_of_the_cue(span=1)

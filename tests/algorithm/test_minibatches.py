import torch
from hypothesis import given
from hypothesis import strategies as st

from mappo.algorithm.minibatches import Chunking


@given(*(st.integers(1, most) for most in (13, 5, 13, 9, 3)), st.booleans())
def test_any_sizes_use_each_step_once_from_its_chunks_memory(
    length, envs, chunk, count, shares, split
):
    chunk = min(chunk, length)
    chunking = Chunking(length, envs, chunk, count, block_steps=7 if split else 1000)
    stamps = (100 * torch.arange(envs) + torch.arange(length)[:, None])[..., None]  # [T, B, 1]
    (epoch,), used = chunking.epochs(1, torch.Generator().manual_seed(0), shares), []
    assert len(epoch) == min(count, -(-length // chunk) * envs)
    for minibatch in epoch:
        before = len(used)
        for block in minibatch:
            steps = block.steps(stamps)
            valid = block.without_padding(steps >= 0)
            counted = block.memory(stamps[::chunk]) + torch.arange(len(steps))[:, None, None]
            assert torch.equal(steps[valid], counted[valid])
            assert steps.numel() <= max(chunk, chunking.block_steps)
            used += steps[valid].tolist()
        assert len(used) > before
    assert sorted(used) == sorted(stamps.flatten().tolist())


def test_each_epoch_is_dealt_anew():
    chunking, generator = Chunking(8, 8, 2, 4, 1000), torch.Generator().manual_seed(0)
    stamps = torch.arange(64).view(8, 8)
    first, second = (x[0][0].steps(stamps).flatten() for x in chunking.epochs(2, generator))
    assert set(first.tolist()) != set(second.tolist())


def test_many_short_chunks_are_not_padded_and_the_minibatches_stay_the_same():
    stamps, found = torch.arange(32 * 128).view(32, 128, 1), []
    for block_steps in (5000, 10**6):
        chunking = Chunking(32, 128, 10, 4, block_steps)
        (epoch,) = chunking.epochs(1, torch.Generator().manual_seed(0))
        shapes = [tuple(block.rows.shape) for block in epoch[0]]
        assert shapes == ([(10, 96), (2, 32)] if block_steps == 5000 else [(10, 128)])
        steps = [(x.steps(stamps), x) for x in epoch[0]]
        found.append({int(y) for x, block in steps for y in x[block.without_padding(x >= 0)]})
    assert found[0] == found[1]
    assert len(found[0]) == 32 * 128 // 4

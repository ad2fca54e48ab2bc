"""What the models are given for readings that are far from Gaussian."""

from math import inf, nan

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict

from mappo.models.features import Featurizer

ROWS = 2000


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fitted(*batches, layout="vector"):
    """A function that standardises, after these batches of `[rows, ...]`."""
    space = Box(-inf, inf, batches[0].shape[1:], batches[0].numpy().dtype)
    featurizer = Featurizer(space, True, {"all": layout})
    for x in batches:
        featurizer.update(x, torch.ones(len(x), dtype=torch.bool))
    if featurizer.grids:
        return featurizer.grids[0]
    return lambda x: featurizer(x, torch.ones(len(x), dtype=torch.bool))


def standardised(x):
    variance, mean = torch.var_mean(x.double(), 0, correction=0)
    return ((x - mean) / variance.sqrt()).float()


def real_readings(rows=ROWS):
    """Three codes, an even spread, and a Gaussian beside an offset."""
    columns = [torch.randint(3, (rows,)), 10 * torch.rand(rows), 0.1 * torch.randn(rows) - 5]
    return torch.stack(columns, 1)


def test_ordinary_readings_give_numpys_moments_of_the_observed_rows():
    featurizer, kept = Featurizer(Box(-inf, inf, (3,)), True), []
    featurizer.block = 600
    for index, rows in enumerate([20, 50, 4, 700, 9]):
        x = (torch.randn(rows, 2, 3) + index) * torch.tensor([1e-3, 1, 10])
        x += torch.tensor([0, -5, 1e6])
        mask = torch.rand(rows, 2) < (0.7 if index != 2 else 0)
        kept.append(x[mask].double().numpy())
        featurizer.update(x.masked_fill(~mask[..., None], nan), mask)
    rows, moments = np.concatenate(kept), featurizer.moments
    np.testing.assert_allclose(moments.mean, rows.mean(0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance, rows.var(0), rtol=1e-3)
    np.testing.assert_allclose(moments(x), (x.numpy() - rows.mean(0)) / rows.std(0), atol=0.01)


@pytest.mark.parametrize("value", [0, 1e-9, 0.1, 1234.567, 1e6 + 0.3])
@pytest.mark.parametrize("rows", [3, 100_000])
def test_a_constant_reads_zero_and_keeps_its_unit(value, rows):
    x = torch.full((rows, 2), float(value))
    read = fitted(x, x, x)
    assert not read(x).any()
    torch.testing.assert_close(read(x + 2), torch.full_like(x, 2), atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [1e-12, 1e-9, 1e12, 1e20, 1e38])
def test_any_order_of_magnitude_is_standardised_alike(size):
    x = torch.rand(1500, 2) * torch.tensor([3, -1])
    read = fitted(*(x * size).chunk(3))
    torch.testing.assert_close(read(x * size), standardised(x), atol=1e-4, rtol=0)


@pytest.mark.parametrize("marker", [9999, -999, 1e20, -inf, torch.finfo().max])
@pytest.mark.parametrize("share", [0.001, 0.08, 0.5, 0.97])
def test_a_marker_leaves_the_statistics_to_the_other_readings(marker, share):
    x, marked = real_readings(), torch.rand(ROWS) < share
    x[marked] = marker
    read = fitted(x, x.flip(0))
    torch.testing.assert_close(read(x[~marked]), standardised(x[~marked]), atol=1e-3, rtol=0)
    assert (read(x[marked]) == 10 * np.sign(marker)).all()


@pytest.mark.parametrize("first", [[9999], [9999, nan], [-9999, 9999], [-9999, nan, 9999]])
def test_markers_that_come_before_the_real_readings_are_forgotten(first):
    x = real_readings()
    start = torch.tensor(first).float().repeat(3, 100).T
    start = start.where(~start.isnan(), x[0])  # one real reading
    read = fitted(start, start, torch.cat([x, start[start[:, 0].abs() == 9999]]), start[:1])
    torch.testing.assert_close(read(x), standardised(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("share", [1 / ROWS, 0.01])
def test_glitches_of_any_size_change_nothing_however_long_they_go_on(share):
    batches, real = [], []
    for _ in range(40):
        x, glitches = real_readings(), torch.randperm(ROWS) < share * ROWS
        real.append(x[~glitches])
        sizes = 10 ** (3 + 6 * torch.rand(ROWS, 3)) * torch.randn(ROWS, 3).sign()
        batches.append(sizes.where(glitches[:, None], x))
    x = torch.cat(real)
    torch.testing.assert_close(fitted(*batches)(x), standardised(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("values", [(0, 1), (-1, 0, 1), (-500, 0)])
def test_the_rounding_of_a_zero_does_not_make_markers_of_the_other_values(values):
    x = torch.tensor(values)[torch.randint(len(values), (ROWS, 1))] + 2e-8 * torch.randn(ROWS, 1)
    torch.testing.assert_close(fitted(x, x)(x), standardised(x), atol=1e-3, rtol=0)


def test_readings_that_move_for_good_are_followed_and_the_earlier_ones_still_count():
    x = torch.cat([real_readings(), 1000 * real_readings() + 1e5, 0.001 * real_readings()])
    torch.testing.assert_close(fitted(*x.chunk(3))(x), standardised(x), atol=1e-3, rtol=0)


@pytest.mark.parametrize("codes", [(1, 2, 3), (-40, -20, -10), (12, 14, 16, 18, 20)])
@pytest.mark.parametrize("background", ["empty", "walls", "noise", "glitch"])
@pytest.mark.parametrize("layout", ["channels_last", "vector"])
def test_rare_codes_stay_apart(codes, background, layout):
    maps = torch.zeros((200, 40, 50) if layout != "vector" else (20_000, 1, 2))
    rows = torch.arange(0, len(maps), 1 if layout != "vector" else 199)
    if background == "walls":
        maps[:, :10, 1:] = 1
    if background == "noise":
        maps[:, :, 1:] += 0.01 * torch.randn_like(maps[:, :, 1:])
    maps[rows, 0, 0] = torch.tensor(codes).float()[rows % len(codes)]
    if background == "glitch":
        maps[5, 0, 0] = 1e6
    shown = maps[:1].repeat(len(codes), 1, 1)
    shown[:, 0, 0] = torch.tensor(codes)
    read = fitted(maps, maps.flip(0), maps.roll(7, 0), layout=layout)
    assert read(shown).flatten(1)[:, 0].diff().min() > 0.8


@pytest.mark.parametrize(
    ("dtype", "offset", "step"),
    [
        (torch.float64, 1.7e9, 1e-3),
        (torch.float64, -48.85, 1e-7),
        (torch.int64, 1_700_000_000_000, 1),
        (torch.int32, 1_700_000_000, 1),
        (torch.float32, 1e4, 1 / 256),
    ],
)
@pytest.mark.parametrize("layout", ["vector", "channels_first"])
def test_an_offset_costs_none_of_the_readings_own_precision(dtype, offset, step, layout):
    codes = torch.randint(3, (ROWS, 2, 1, 1))
    x = codes.to(dtype) * step + offset
    read = fitted(*x.chunk(2), layout=layout)(x).flatten(1)
    torch.testing.assert_close(read, standardised(codes.flatten(1)), atol=0.15, rtol=0)


def test_precise_and_plain_leaves_share_one_vector():
    featurizer = Featurizer(Dict(a=Box(0, 1, ()), t=Box(0, inf, (), np.float64)), True)
    tree = {"a": torch.tensor([0.0, 1]), "t": torch.tensor([0.5, 0.25]).double() + 1.7e9}
    both = torch.ones(2, dtype=torch.bool)
    featurizer.update(tree, both)
    assert torch.equal(featurizer(tree, both), torch.tensor([[-1.0, 1], [1, -1]]))


def test_a_rare_reading_beside_a_common_value_does_not_make_a_marker_of_the_other():
    """As with a contact force that is clipped at 1, and is nearly always either that or 0."""
    x = (torch.rand(ROWS, 1) < 0.25).float()
    late = x.where((torch.rand(ROWS, 1) > 0.03) | (x == 0), 0.99)
    read = fitted(x, *(late.roll(shift) for shift in range(5)))
    torch.testing.assert_close(read(x), standardised(x), atol=0.01, rtol=0)


def test_a_sparse_clipped_force_keeps_its_zero():
    featurizer, everywhere = Featurizer(Box(0, 1, (16,)), True), torch.ones(1000).bool()
    for _ in range(50):
        size, touch = torch.rand(2, 1000, 16)
        featurizer.update((50 * size).clamp(max=1) * (touch < 0.01), everywhere)
        assert featurizer.moments(torch.zeros(16)).abs().max() < 0.2


def test_rare_readings_widen_the_range_beside_a_marker_that_is_known():
    featurizer, everywhere = Featurizer(Box(-inf, inf, (32,)), True), torch.ones(1000).bool()
    for _ in range(100):
        size, touch, is_marked = torch.rand(3, 1000, 32)
        featurizer.update((500 * size * (touch < 0.01)).where(is_marked > 0.3, 9999), everywhere)
    shown = featurizer.moments(torch.tensor([0.0, 100, 250, 9999])[:, None].repeat(1, 32))
    assert shown.diff(dim=0).min() > 0


@pytest.mark.parametrize("sign", [1, -1])
def test_a_marker_is_found_beside_one_common_value_and_rare_readings(sign):
    value, is_rare, is_marked = torch.rand(3, 12, ROWS, 8)
    read = fitted(*sign * (value * (is_rare < 0.03)).where(is_marked > 0.6, 9999))
    shown = sign * read(sign * torch.tensor([0, 0.2, 0.4, 9999])[:, None].repeat(1, 8))
    assert shown.diff(dim=0).min() > 1


@pytest.mark.parametrize(
    ("marker", "others"),
    [
        (9999, []),
        (9999, [1, 1]),
        (0, [0, 0, 1]),
        (9999, [-9999, 1]),
        (0, [1, 1, 9999]),
        (9999, [0, 0]),
    ],
)
def test_a_value_that_turns_out_late_to_be_a_marker_drifts_off_and_never_jumps(marker, others):
    featurizer, everywhere = Featurizer(Box(-inf, inf, (1,)), True), torch.ones(240).bool()
    early = torch.tensor([marker, *others]).float().repeat(240)[:240, None]
    real, path = 1 + 0.01 * torch.rand(120, 1), []
    late = torch.cat([early[:1].expand(120, 1), real])
    for update in range(200):
        featurizer.update(early if update < 100 else late, everywhere)
        path.append(featurizer.moments(early[0]).item())
    assert np.abs(np.diff(path)).max() < 0.5
    assert abs(path[-1]) == 10
    torch.testing.assert_close(featurizer.moments(real), standardised(real), atol=1e-3, rtol=0)


def test_a_marker_stays_at_the_clip_while_the_other_readings_happen_to_be_equal():
    two, three = (torch.tensor(x).repeat(50)[:, None] for x in ([0.0, 1], [0, 0.99, 1]))
    assert fitted(*[two] * 20, three, *[two] * 20)(two)[:2].tolist() == [[-10], [0]]

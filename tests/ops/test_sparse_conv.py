"""Voxels and sparse convolution against dense, plain twins."""

import numpy as np
import pytest
import torch
from support import array
from torch.nn import functional
from torch.testing import assert_close

import boxwright as bw
from boxwright.ops import Sites, Window, sparse_conv, strided, submanifold, voxelize
from boxwright.ops.convolution import sparse_conv_relu


def random_sites(rng, shape, density, device, rows=None):
    active = torch.tensor(rng.random(shape) < density)
    keys = active.ravel().nonzero()[:, 0]
    keys = keys[rng.integers(len(keys), size=9)].tolist() + keys.tolist() if len(keys) else []
    shuffled = torch.tensor(rng.permutation([*keys, -1]), device=device)
    return Sites.holding(shuffled, shape, rows)[0], active


def dense_conv(grid, weight, window):
    kernel = weight.permute(2, 1, 0).unflatten(2, window.kernel)
    return functional.conv3d(grid.movedim(4, 1), kernel, None, *window[1:]).movedim(1, 4)


def check(rng, device, shape, density, window, own, channels, dtype=torch.float32, spare=0):
    sites, active = random_sites(
        rng, shape, density, device, (spare and np.prod(shape) + spare) or None
    )
    taps = int(np.prod(window.kernel))
    reached = dense_conv(active[..., None].double(), torch.ones(taps, 1, 1).double(), window)
    reached = active if own else reached[..., 0] > 0
    rows = (spare and int(reached.sum()) + spare) or None
    out, rulebook = (
        (sites, submanifold(sites, window.kernel)) if own else strided(sites, window, rows)
    )
    inputs, outputs = int(active.sum()), int(reached.sum())
    assert out.coordinates[:outputs].tolist() == reached.nonzero().tolist()
    assert (out.keys[outputs:] == -1).all() and out.size == outputs

    x = torch.randn(len(sites.keys), channels[0]).to(device, dtype)
    x[inputs:] = torch.nan  # padding is never read
    weight = (torch.randn(taps, *channels) / channels[0] ** 0.5).to(dtype).float().to(device)
    upstream = torch.randn(len(out.keys), channels[1]).to(device, dtype)
    y = sparse_conv(x.requires_grad_(), weight.requires_grad_(), rulebook)
    by_x, by_weight = torch.autograd.grad(y, [x, weight], upstream)
    assert y.dtype == dtype and not y[outputs:].any() and not by_x[inputs:].any()

    plain = [t.detach().cpu().double().requires_grad_() for t in (x[:inputs], weight)]
    grid = torch.zeros(*shape, channels[0]).double().index_put((active,), plain[0])
    expected = dense_conv(grid, plain[1], window)[reached]
    gradients = torch.autograd.grad(expected, plain, upstream[:outputs].cpu().double())
    relative = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}[dtype]
    for ours, theirs in zip(
        (y[:outputs], by_x[:inputs], by_weight), (expected, *gradients), strict=True
    ):
        usual = theirs.square().mean().sqrt().nan_to_num().item()
        assert_close(ours.cpu().double(), theirs, rtol=relative, atol=relative * usual)

    bias = torch.randn(channels[1], device=device)
    for skip in None, upstream:
        fused = sparse_conv_relu(x.detach(), weight.detach(), rulebook, bias, skip)[:outputs]
        total = expected + bias.cpu() + (0 if skip is None else skip[:outputs].cpu())
        assert_close(fused.cpu().double(), total.relu(), rtol=relative, atol=3 * relative)


@pytest.fixture
def short_spans(monkeypatch):
    """Several partial sums even for a few rows, which also spares the interpreter."""
    monkeypatch.setattr(pytest.importorskip("boxwright.ops.gpu.convolution"), "_SPAN", 128)


@pytest.mark.parametrize("seed", range(8))
def test_sparse_convolution_is_the_dense_one_at_active_sites(seed, device, short_spans):
    rng, own = np.random.default_rng(seed), seed % 2 == 0
    torch.manual_seed(seed)
    kernel = tuple(rng.choice([1, 3, 3] if own else [1, 2, 3], 3).tolist())
    stride = (1, 1, 1) if own else tuple(rng.integers(1, 4, 3).tolist())
    padding = tuple(size // 2 if own else int(rng.integers(size)) for size in kernel)
    shape = (int(rng.integers(1, 4)), *rng.integers(3, 10, 3).tolist())
    channels = rng.integers(1, 41, 2).tolist()
    window = Window(kernel, stride, padding)
    check(rng, device, shape, rng.uniform(0.05, 0.5), window, own, channels, spare=seed // 4 * 131)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("own", [True, False])
def test_many_rows_and_channels(own, dtype, device, rng):
    window = Window((3, 3, 3), (1, 1, 1) if own else (2, 2, 2), (1, 1, 1))
    check(rng, device, (2, 23, 19, 17), 0.4, window, own, (67, 131), dtype)


def test_half_precision_and_several_channel_blocks(device, rng, short_spans):
    window = Window((1, 3, 1), (1, 2, 1), (0, 1, 0))
    check(rng, device, (1, 4, 7, 5), 0.5, window, False, (130, 129), torch.float16)


@pytest.mark.parametrize("own", [True, False])
def test_no_sites_at_all(own, device, rng):
    check(rng, device, (2, 3, 3, 3), 0, Window((3, 3, 3), (1, 1, 1), (1, 1, 1)), own, (3, 2))


def test_the_thread_count_changes_nothing(rng):
    sites, _ = random_sites(rng, (1, 30, 30, 20), 0.3, "cpu")
    x, weight = torch.randn(len(sites.keys), 8), torch.randn(27, 8, 8, requires_grad=True)
    results, threads = [], torch.get_num_threads()
    for count in 1, 3:
        torch.set_num_threads(count)
        y = sparse_conv(x, weight, submanifold(sites))
        results.append((y, *torch.autograd.grad(y, weight, x)))
    torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


def test_voxels_are_the_means_of_their_points_in_any_order(device, rng):
    low, size, cells = np.float32([-2, -3, -1]), np.float32([0.5, 0.75, 0.4]), [8, 8, 5]
    points = (rng.uniform(-1, 1, (2, 700, 5)) * [2.5, 3.5, 1.2, 255, 1]).astype(np.float32)
    points[0, :9], points[1, 0, 4], points[1, 1, :3], points[1, 2, 2] = np.nan, np.inf, low, 1
    x, y, z = (places := np.floor((points[..., :3] - low) / size)).transpose(2, 0, 1)
    inside = ((places >= 0) & (places < cells)).all(2) & np.isfinite(points).all(2)
    where = np.stack([np.indices(x.shape)[0], y, x, z], 2)[inside]
    voxels, rows = np.unique(where, axis=0, return_inverse=True)

    def voxelized(cloud):
        return voxelize(torch.tensor(cloud, device=device), [-2, -3, -1, 2, 3, 1], size, None, 1)

    sites, means, owners = voxelized(points)
    assert sites.shape == (2, 8, 8, 6) and sites.coordinates.tolist() == voxels.tolist()
    assert (array(owners)[inside] == rows).all() and (array(owners)[~inside] == -1).all()
    expected = [points[inside][rows == row].mean(0) for row in range(len(voxels))]
    np.testing.assert_allclose(array(means), expected, rtol=1e-5, atol=1e-4)
    assert torch.equal(voxelized(rng.permutation(points, axis=1))[1], means)


def test_no_points_in_range(device):
    for rows in [[500, 0, 0, 0.5], [0, 0, 40, 0.1]], np.empty((0, 4)):
        points = torch.tensor(rows, device=device)[None]
        assert voxelize(points, [0, -4, -3, 7, 4, 1], [0.5, 0.5, 0.1])[1].shape == (0, 4)


def test_mistakes_are_named():
    sites, rows = Sites.at(torch.tensor([[0, 2, 1, 0], [0, 0, 1, 2]]), (1, 3, 3, 3))
    assert rows.tolist() == [1, 0]
    rulebook = submanifold(sites)
    for message, call in {
        "outside": lambda: Sites.at(torch.tensor([[0, 3, 0, 0]]), (1, 3, 3, 3)),
        "must be odd": lambda: submanifold(sites, (2, 3, 3)),
        "does not fit": lambda: strided(sites, Window((4, 1, 1))),
        r"features \(2, C\)": lambda: sparse_conv(torch.ones(1, 2), torch.ones(27, 2, 2), rulebook),
        r"\(27, C, K\)": lambda: sparse_conv(torch.ones(2, 2), torch.ones(27, 3, 2), rulebook),
    }.items():
        with pytest.raises(bw.InputError, match=message):
            call()
    with pytest.raises(RuntimeError, match="more active sites than rows"):
        strided(sites, Window(), rows=1)

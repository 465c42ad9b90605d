"""The CPU's own layers against PyTorch's in float64."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import assert_near
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from boxwright.ops import map_norms, workspace
from boxwright.ops.cell_maps import CellMap, numbered, tiles_over
from boxwright.ops.conv2d import autocorrelation, conv2d, conv_5x5, conv_enlarging, conv_of_cells
from boxwright.ops.cpu.threads import in_threads
from boxwright.ops.workspace import Workspace

pytestmark = pytest.mark.usefixtures("own_layers")


@pytest.fixture(autouse=True)
def threads():
    """Several, also where the tests' processes have one each."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


def assert_same_function(ours, theirs, *inputs):
    """Values and gradients."""
    narrow, wide = (
        [t.to(kind).detach().requires_grad_() for t in inputs]
        for kind in (torch.float32, torch.float64)
    )
    expected = theirs(*wide)
    upstream = torch.randn_like(expected)
    with Workspace().active():
        found = ours(*narrow)
        gradients = torch.autograd.grad(found, narrow, upstream.float())
        with torch.inference_mode():
            assert_near(ours(*narrow), expected, 2e-5)
    assert_near(found, expected, 2e-5)
    for own, plain in zip(gradients, torch.autograd.grad(expected, wide, upstream), strict=True):
        assert_near(own, plain, 1e-4)


def random_map(rng, channels, least=1):
    frames, (rows, columns) = rng.integers(1, 4), rng.integers(least, 40, 2)
    x = torch.randn(frames, channels, rows, columns)
    return x.contiguous(memory_format=torch.channels_last) if rng.random() < 0.7 else x


@pytest.mark.parametrize("seed", range(40))
def test_any_convolution_and_its_gradients(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    kernel, stride, padding = (
        (3, 1, 1)
        if seed % 2
        else (rng.integers(1, 6, 2), rng.integers(1, 4, 2), rng.integers(0, 4, 2))
    )
    channels, outputs = rng.choice([1, 3, 8, 13, 16, 27, 48, 67, 300], 2, replace=False)
    x, weight = (
        random_map(rng, channels, 1 if seed % 2 else 5),
        torch.randn(outputs, channels, *np.broadcast_to(kernel, 2)),
    )
    settings = np.broadcast_to(stride, 2).tolist(), np.broadcast_to(padding, 2).tolist()
    assert_same_function(
        lambda *given: conv2d(*given, *settings),
        lambda *given: torch.conv2d(*given, *settings),
        *(x, weight, torch.randn(outputs)),
    )


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("skip_shape", [(2, 21, 19, 22), (1, 21, 1, 1)])
def test_a_skip_and_relu_are_fused_and_keep_what_is_not_a_number(rng, kernel, skip_shape):
    x, weight, skip = (
        torch.randn(2, 24, 19, 22),
        torch.randn(21, 24, kernel, kernel),
        torch.randn(skip_shape),
    )
    expected = (torch.conv2d(x, weight, padding=kernel // 2) + skip).relu()
    with Workspace().active(), torch.inference_mode():
        assert_near(conv2d(x, weight, padding=kernel // 2, skip=skip, relu=True), expected, 2e-5)
        x[1, 5, 7, 7] = torch.nan
        out = conv2d(x, weight, padding=kernel // 2, relu=True)
    assert out[1, :, 7, 7].isnan().all() and out[0].isfinite().all()


def test_what_does_not_fit_is_left_to_pytorch(rng):
    x = torch.randn(1, 16, 8, 8)
    with Workspace().active(), torch.inference_mode():
        for weight, options in [
            (torch.randn(16, 8, 3, 3), {"groups": 2}),
            (torch.randn(16, 16, 3, 3), {"dilation": 2}),
            (torch.randn(16, 16, 3, 3), {"padding": "same"}),
        ]:
            assert conv2d(x, weight, **options).equal(torch.conv2d(x, weight, **options))
        assert conv2d(x[:0], weight).shape == (0, 16, 6, 6)
        for weight in torch.randn(4, 17, 3, 3), torch.randn(4, 16, 9, 9):
            with pytest.raises(RuntimeError):
                conv2d(x, weight)


@pytest.mark.parametrize("factor", [2, 3, 4])
def test_enlarging(rng, factor):
    assert_same_function(
        conv_enlarging,
        lambda x, weight: functional.conv_transpose2d(x, weight, stride=factor),
        *(random_map(rng, 19), torch.randn(19, 35, factor, factor)),
    )


@pytest.mark.parametrize("share", [0, 0.05, 1])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_map_with_empty_cells(rng, share, stride):
    row_of, count = numbered(rng.random((2, 21, 14)) < share)

    def dense(rows, weight):
        canvas = functional.pad(rows, (0, 0, 0, 1))[row_of].permute(0, 3, 1, 2)
        return torch.conv2d(canvas, weight, None, stride, 1)

    assert_same_function(
        lambda rows, weight: conv_of_cells(CellMap(rows, row_of), weight, stride, 1),
        dense,
        *(torch.randn(count + 1, 10), torch.randn(17, 10, 3, 3)),
    )


@pytest.mark.parametrize("channels", [3, 20])
@pytest.mark.parametrize("sides", [(1, 2), (13, 30)])
def test_the_autocorrelation_and_its_gradient_s_convolution(rng, channels, sides):
    x, weight = torch.rand(2, channels, *sides), torch.randn(channels, channels, 5, 5)
    with Workspace().active(), torch.no_grad():
        lags, spread = autocorrelation(x), conv_5x5(x, weight, weight[:, 0, 0, 0])
    assert_near(lags, conv2d_weight(x.double(), weight.shape, x.double(), padding=2), 1e-5)
    assert_near(spread, torch.conv2d(x, weight, weight[:, 0, 0, 0], padding=2), 2e-5)


@pytest.mark.parametrize("share", [0, 0.02, 0.5, 1])
def test_tiles_cover_each_wanted_cell_once(rng, share):
    wanted, covers = rng.random((2, 23, 37)) < share, np.zeros((2, 23, 37), int)
    for frame, top, left in tiles_over(wanted):
        assert wanted[frame, top : top + 4, left : left + 4].any()
        covers[frame, top : top + 4, left : left + 4] += 1
    assert (covers[wanted] == 1).all() and covers.max() <= 1


@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("kind", ["batch", "running", "group"])
@pytest.mark.parametrize("channels", [6, 48])
def test_norms(rng, kind, relu, channels):
    running = torch.stack([torch.randn(channels) + 9, torch.rand(channels) + 0.5])
    left = {}

    def normalised(module, x, weight, bias, **options):
        if kind == "group":
            return module.group_norm(x, 3, weight, bias, 1e-3, **options)
        left[module] = running.to(x.dtype).clone()
        return module.batch_norm(
            x, *left[module], weight, bias, kind == "batch", 0.1, 1e-3, **options
        )

    assert_same_function(
        lambda *given: normalised(map_norms, *given, relu=relu),
        lambda *given: normalised(functional, *given).clamp(0 if relu else -torch.inf),
        *(random_map(rng, channels, 2) + 9, torch.randn(channels), torch.randn(channels)),
    )
    if kind != "group":
        assert_near(left[map_norms], left[functional], 1e-6)


def test_a_flat_map_far_from_zero_keeps_its_small_variance(rng):
    x, ones = 50 + 0.01 * torch.randn(1, 4, 300, 300), torch.ones(4)
    expected = functional.group_norm(x.double(), 2, ones.double(), ones.double())
    assert_near(map_norms.group_norm(x, 2, ones, ones, 1e-5), expected, 3e-4)


def test_a_block_is_lent_again_only_when_its_last_view_is_gone():
    like, space = torch.empty(0), pickle.loads(pickle.dumps(Workspace()))
    with space.active():
        first = workspace.empty(like, (300, 300))
        place, part = first.data_ptr(), first[5:].numpy()[3]
        del first
        second = workspace.empty(like, (300, 300))
        assert second.data_ptr() != place and second.data_ptr() % 64 == 0
        del part
        assert workspace.empty(like, (299, 300)).data_ptr() == place


def test_threads_may_share_a_workspace_and_their_number_changes_nothing(rng):
    space, weight = Workspace(frozen=True), torch.nn.Parameter(torch.randn(32, 32, 3, 3))
    maps = torch.randn(12, 1, 32, 40, 40)

    def work(x, threads=2):
        torch.set_num_threads(threads)
        with space.active(), torch.inference_mode():
            return conv2d(conv2d(x, weight, padding=1), weight, stride=2)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(work, maps))
    assert all(out.equal(work(x, 1)) for out, x in zip(found, maps, strict=True))


def test_an_error_in_any_thread_reaches_the_caller():
    def kernel(thread, turns):
        if thread == 2:
            raise MemoryError

    with pytest.raises(MemoryError):
        in_threads(kernel, 3)


def test_only_a_frozen_workspace_keeps_weights_and_only_lasting_ones(rng):
    x, weight = torch.randn(1, 16, 9, 9), torch.nn.Parameter(torch.randn(16, 16, 3, 3), False)
    for space, changing in (Workspace(), weight), (Workspace(frozen=True), torch.randn(16)):
        with space.active(), torch.inference_mode():
            given = x, weight, None if changing is weight else changing
            conv2d(*given)
            changing.neg_()
            assert_near(conv2d(*given), torch.conv2d(*given), 2e-5)

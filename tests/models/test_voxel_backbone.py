import copy
import re

import pytest
import torch
from msgspec.structs import replace
from support import SMALL_VOXELS, TESTS, random_batch, unsettled
from torch import nn
from torch.testing import assert_close

import boxwright as bw
from benchmarks.voxels import PeerBackbone
from boxwright.detectors.centerpoint.batches import PointBatches
from boxwright.detectors.recipes import load_recipe
from boxwright.models.centerpoint.config import VoxelConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen, norm_relu_rows
from boxwright.models.lidar.encoder import Capacity
from boxwright.models.lidar.voxels import VoxelBackbone


def test_the_parameter_counts_are_the_published_ones():
    model = CenterPoint(load_recipe("centerpoint-nuscenes-voxel").model, 5)
    counts = [sum(p.numel() for p in part.parameters()) for part in (model.encoder, model.neck)]
    assert counts == [2_695_312, 4_576_768] and model.encoder.out_channels == 256
    # The published head also has a bias before each of its 37 norms.
    assert sum(p.numel() for p in model.head.parameters()) == 1_669_510 - 37 * 64


@pytest.mark.parametrize(
    ("name", "shape"),
    [("nuscenes-voxel", (180, 180)), ("kitti-voxel", (400, 352)), ("nuscenes-warmup", (200, 200))],
)
def test_the_heat_maps_have_the_stated_sizes(name, shape):
    assert load_recipe(f"centerpoint-{name}").model.map_grid.shape == shape


@pytest.mark.parametrize("data", ["nuscenes-frame", "kitti-small"])
def test_the_backbone_gives_spconvs_map_on_a_real_scan(data, real_data, rng):
    pytest.importorskip("spconv")
    points = torch.tensor(bw.open_dataset(real_data(data))[0].points)[None]
    config = load_recipe(f"centerpoint-{data.split('-')[0]}-voxel").model
    ours = unsettled(VoxelBackbone(points.shape[2], config)).eval().requires_grad_(False)
    theirs, threads = PeerBackbone(ours, "spconv").eval(), torch.get_num_threads()
    torch.set_num_threads(1)  # with more, spconv's sums race on a CPU
    with torch.no_grad():
        expected = theirs(*theirs.inputs(points))
    torch.set_num_threads(threads)
    assert expected.std() > 0.01
    for model in ours, frozen(ours, torch.float32):
        assert_close(model(points, torch.float32, None)[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("rows", "channels"), [(9, 5), (70, 300)])
def test_the_norm_of_padded_rows_is_batch_norm(training, rows, channels, device, rng):
    norm = unsettled(nn.BatchNorm1d(channels)).to(device, torch.float64).train(training)
    x, skip, upstream = torch.randn(3, rows, channels, dtype=torch.float64, device=device)
    plain, bias = copy.deepcopy(norm), torch.randn_like(x[0], requires_grad=True)
    padded = [torch.cat([t.requires_grad_(), 0 * t.detach()]) for t in (x, skip)]
    count = torch.tensor(rows, dtype=torch.int32, device=device)
    found = norm_relu_rows(norm, padded[0], count, bias, padded[1])[:rows]
    expected = (plain(x + bias) + skip).relu()
    assert_close(found, expected)
    assert_close((norm.running_mean, norm.running_var), (plain.running_mean, plain.running_var))
    ours, theirs = (
        torch.autograd.grad(y, [x, skip, bias, *own.parameters()], upstream, materialize_grads=True)
        for y, own in ((found, norm), (expected, plain))
    )
    assert_close(ours, theirs)


def test_a_capacity_changes_nothing_and_a_smaller_one_is_refused(rng):
    batch, results = random_batch(rng), []
    least = VoxelBackbone.rows_needed(batch[0], SMALL_VOXELS)
    for capacity in None, Capacity(least), Capacity([3 * rows for rows in least]):
        torch.manual_seed(0)
        model = CenterPoint(SMALL_VOXELS, 5)
        terms = model.losses(*batch, capacity=capacity)
        gradients = torch.autograd.grad(
            sum(terms.values()), list(model.parameters()), materialize_grads=True
        )
        results.append((terms, model.state_dict(), gradients))
    assert_close(results[1:], results[:1] * 2, rtol=1e-3, atol=1e-3)
    with pytest.raises(RuntimeError, match="more active sites"):
        model.losses(*batch, capacity=Capacity([*least[:-1], least[-1] - 1]))


@pytest.mark.parametrize("max_points", [0, 2])
def test_too_few_rows_at_any_level_are_reported(max_points, device, rng):
    config = replace(SMALL_VOXELS, max_points=max_points, voxels=VoxelConfig(0.25, (4,) * 5, False))
    backbone = frozen(VoxelBackbone(5, config), torch.float32).to(device)
    points = random_batch(rng, frames=1, points=30)[0].to(device)
    least, fits = VoxelBackbone.rows_needed(points, config), torch.tensor(False, device=device)
    for level in 0, 3, None:
        rows = [count - (k == level) for k, count in enumerate(least)]
        backbone(points, torch.float32, Capacity(rows, fits))
        assert fits == (level is None)


def test_the_loader_counts_the_voxels_of_the_largest_pass(streets):
    recipe = load_recipe("centerpoint-kitti-voxel", ["train.micro_batch=2"])
    batches = PointBatches(bw.open_dataset(streets), recipe, 0, fixed_shapes=True)
    points, _, _, *capacity = next(batches.stream(0, workers=1, pin=False))
    needed = [VoxelBackbone.rows_needed(frames, recipe.model) for frames in points.chunk(2)]
    for rows, *counts in zip(map(len, capacity), *needed, strict=True):
        assert max(counts) <= rows <= 1.07 * max(counts) + 1024


@pytest.mark.parametrize("head", ["branches", "linear"])
def test_a_frozen_copy_gives_the_same_boxes(head, rng):
    config = replace(SMALL_VOXELS, head=head, decode=replace(SMALL_VOXELS.decode, min_score=0))
    model, points = CenterPoint(config, 5).eval(), random_batch(rng)[0]
    unsettled(model)
    features = frozen(model, torch.float32).features(points, torch.float32)
    assert_close(features, model.features(points, torch.float32), rtol=1e-3, atol=1e-3)
    points[0] += 500
    assert (model(points).labels >= 0).any(1).tolist() == [False, True]


def test_a_batch_with_no_voxels_is_ordinary(rng):
    model, (points, boxes, labels) = CenterPoint(SMALL_VOXELS, 5), random_batch(rng)
    loss = sum(model.losses(points + 500, boxes, labels).values())
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert (frozen(model, torch.float32)(points + 500).labels == -1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.voxels.height=0.5", "24 or more whole layers"),
        ("model.voxels.height=0.15", "whole layers"),
        ("model.voxels.height=1e-6", "voxels"),
        ("model.point_range=[0, -45, -3, 91, 45, 1]", r"90 or 91\.2"),
    ],
)
def test_a_grid_that_cannot_work_is_refused(change, message):
    with pytest.raises(bw.InputError, match=message):
        load_recipe("centerpoint-nuscenes-voxel", [change])


def test_the_examples_in_the_docs_run():
    page = (TESTS.parent / "docs/centerpoint.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    assert names["grid"].shape == (2, 40, 40, 20, 32) and names["loss"] > 0

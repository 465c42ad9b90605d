import copy
import re
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace
from support import SMALL_VOXELS, random_batch, unsettled
from torch import nn
from torch.testing import assert_close

import boxwright as bw
from benchmarks.voxels import PeerBackbone
from boxwright.engine.point_batches import PointBatches
from boxwright.engine.recipe import load_recipe
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.voxels import VoxelBackbone, room_needed
from boxwright.models.layers import frozen, norm_rows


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
def test_the_norm_of_padded_rows_is_batch_norm(training, rng):
    norm = unsettled(nn.BatchNorm1d(5)).double().train(training)
    plain, x, bias = copy.deepcopy(norm), torch.randn(9, 5).double(), torch.randn(5).double()
    leaves, upstream = [x.requires_grad_(), bias.requires_grad_()], torch.randn(9, 5).double()
    found = norm_rows(norm, torch.cat([x, 0 * x.detach()]), torch.tensor(9), bias)[:9]
    expected = plain(x + bias)
    assert_close(found, expected)
    assert_close((norm.running_mean, norm.running_var), (plain.running_mean, plain.running_var))
    assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (found, expected)))


def test_a_room_changes_nothing_and_a_smaller_one_is_refused(rng):
    batch, results = random_batch(rng), []
    least = room_needed(batch[0], SMALL_VOXELS)
    for room in None, least, 3 * least:
        torch.manual_seed(0)
        model = CenterPoint(SMALL_VOXELS, 5)
        terms = model.losses(*batch, room=room)
        sum(terms.values()).backward()
        results.append((terms, model.state_dict(), [p.grad for p in model.parameters()]))
    assert_close(results[1:], results[:1] * 2, rtol=1e-3, atol=1e-3)
    with pytest.raises(RuntimeError, match="more active sites"):
        model.losses(*batch, room=least - 2)


def test_the_loader_counts_the_room_for_a_gpu(streets):
    recipe = load_recipe("centerpoint-kitti-voxel")
    batches = PointBatches(bw.open_dataset(streets), recipe, 0, with_room=True)
    points, _, _, room = next(batches.stream(0, workers=1, pin=False))
    assert 1 <= len(room) / room_needed(points, recipe.model) <= 1.25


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
    sum(model.losses(points + 500, boxes, labels).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters())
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
    page = (Path(__file__).parents[1] / "docs/centerpoint.md").read_text(encoding="utf-8")
    names = {}
    for example in re.findall(r"```python\n(.*?)```", page, re.S):
        exec(example, names)
    assert names["grid"].shape == (2, 40, 40, 20, 32) and names["loss"] > 0

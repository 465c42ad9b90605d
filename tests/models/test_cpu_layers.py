"""Whole networks give the same within a workspace as on PyTorch's layers."""

import copy

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import (
    SMALL_NETWORK,
    SMALL_SMOKE,
    SMALL_SPARSEDRIVE,
    SMALL_VOXELS,
    assert_near,
    camera_batch,
    mono_batch,
    random_batch,
    unsettled,
)

from benchmarks.runtimes import detector_of
from boxwright.detectors.smoke.method import MonoObjective
from boxwright.detectors.sparsedrive.method import MultiViewObjective
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.step import TrainStep
from boxwright.models.centerpoint.config import NeckConfig, SecondStageConfig
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.skipping import SkippingNeck
from boxwright.models.image.backbone import Backbone, computing_in
from boxwright.models.image.config import BackboneConfig
from boxwright.models.layers import frozen
from boxwright.models.smoke.model import Smoke
from boxwright.models.sparsedrive.model import SparseDrive
from boxwright.ops.workspace import Workspace

pytestmark = pytest.mark.usefixtures("own_layers")

# Wide enough for tiles, and large enough for cells that neither points nor borders reach.
WIDE = replace(
    SMALL_NETWORK,
    point_range=(-34.0, -26.0, -3.0, 34.0, 26.0, 3.0),
    stride=2,
    encoder_channels=(16, 24),
    head_channels=17,
    neck=NeckConfig((16, 20, 33), (2, 2, 2), (1, 2, 1), 16),
)
NETWORKS = {
    "enlarged": WIDE,
    "shrunk": replace(WIDE, stride=8),
    "at stride 1": replace(WIDE, stride=1, neck=NeckConfig((16, 16), (1, 2), (1, 0), 16)),
    "thirds": replace(
        WIDE, point_range=(-22.5, -31.5, -3.0, 22.5, 31.5, 3.0), stride=3,
        neck=NeckConfig((16, 16), (3, 3), (1, 1), 19), encoder_channels=(5, 9, 16),
    ),
    "capped": replace(WIDE, max_points=2, empty_slots=True),
    "linear": replace(WIDE, head="linear"),
    "narrow": SMALL_NETWORK,
    "voxels": SMALL_VOXELS,
}  # fmt: skip


def scans(rng, config):
    """Pairs of scans: a few points, none, the corners, a cluster, and a point in most pillars."""
    low, high = np.split(np.array(config.point_range), 2)
    corners = np.array([[0, 0, 0.5], [0, 1, 0.5], [1, 0, 0.5], [1, 1, 0.5]]) * 0.9999
    for shares in (
        rng.random((2, 5, 3)),
        np.full((2, 3, 3), np.nan),
        np.stack([corners, corners * np.nan]),
        rng.normal([[[0.5] * 3], [[0.1] * 3]], 0.03, (2, 400, 3)),
        rng.random((2, 20_000, 3)),
    ):
        others = rng.random((*shares.shape[:2], 2))
        yield torch.tensor(np.concatenate([low + shares * (high - low), others], 2)).float()


@pytest.mark.parametrize("name", NETWORKS)
@torch.inference_mode()
def test_skipping_changes_no_logit_and_no_code(rng, name):
    config, space = NETWORKS[name], Workspace(frozen=True)
    model = frozen(unsettled(CenterPoint(config, 5)), torch.float32)
    rows, columns = config.map_grid.shape
    for points in scans(rng, config):
        cells = torch.randint(rows * columns, (2, 2, 150))
        cells[..., :3] = torch.tensor([0, columns - 1, rows * columns - 1])
        logits, codes_at, _, seen = model._heads(points, torch.float32, None)
        with space.active():
            found, found_at, _, also_seen = model._skipping_heads(points, torch.float32, None)
            codes = found_at(cells)
        assert_near(found, logits, 1e-4)
        assert_near(codes, codes_at(cells), 1e-4)
        assert also_seen.equal(seen)


@torch.inference_mode()
def test_only_what_a_point_reaches_is_computed(rng):
    model, points = frozen(CenterPoint(WIDE, 5), torch.float32), torch.zeros(1, 1, 5)
    with Workspace().active():
        first, *_, last = SkippingNeck(model.neck)(model.encoder.occupied(points, None)[0])
    assert first.reached.sum() == 9
    assert last.reached.sum() <= 32**2 and len(last.cells.rows) < last.reached.size / 2


@pytest.mark.parametrize("option", ["none", "flip", "second stage"])
@torch.inference_mode()
def test_the_boxes_are_the_same(rng, option):
    config = replace(WIDE, second_stage=SecondStageConfig(enabled=option == "second stage"))
    model = frozen(CenterPoint(config, 5), torch.float32)
    model.head.heat.weight *= 1000
    flip, (*_, points) = FlipTest(model.coder) if option == "flip" else None, scans(rng, config)
    points = flip.views(points) if flip else points
    # A threshold that half of the boxes pass.
    least = model.proposals(points, torch.float32, None, flip)[0].scores.unique()[4:-4]
    model.decoder.config = replace(
        config.decode, min_score=least[len(least) // 2 :][:2].mean().item()
    )
    expected = model(points, flip=flip)
    with Workspace().active():
        found = model(points, flip=flip)
    kept = expected.labels >= 0
    assert found.labels.equal(expected.labels) and 0 < kept.sum() < kept.numel()
    assert_near(found.boxes[kept], expected.boxes[kept], 1e-5)
    assert_near(found.scores[kept], expected.scores[kept], 1e-4)


def assert_same_learning(differentiated):
    """Rounding can tip one ReLU or maximum, which shows in so small a batch: hence the draws."""

    def agrees():
        model, plain = differentiated()
        buffers = (dict(own.named_buffers()) for own in (model, plain))
        torch.testing.assert_close(*buffers, rtol=1e-3, atol=1e-5, check_dtype=False)
        floor = 1e-6 * max(p.grad.abs().max() for p in plain.parameters())
        pairs = zip(model.parameters(), plain.parameters(), strict=True)
        return all((p.grad - q.grad).norm() <= 1e-3 * q.grad.norm() + floor for p, q in pairs)

    assert any(agrees() for _ in range(5))


@pytest.mark.parametrize("name", ["enlarged", "shrunk", "thirds", "capped", "narrow"])
@pytest.mark.parametrize("training", [True, False])
def test_centerpoint_learns_the_same(rng, name, training):
    """Against float64, since PyTorch's float32 batch norm is the further from it."""

    def differentiated():
        model = unsettled(CenterPoint(NETWORKS[name], 5)).train(training)
        plain, batch = copy.deepcopy(model).double(), random_batch(rng)
        plain.encoder.layers[0].register_forward_pre_hook(lambda _, x: (x[0].double(), *x[1:]))
        expected = sum(plain.losses(*batch, torch.float64).values())
        expected.backward()
        with Workspace().active():
            loss = sum(model.losses(*batch).values())
            loss.backward()
        assert_near(loss, expected, 1e-5)
        return model, plain

    assert_same_learning(differentiated)


def _camera_model(kind):
    wide = {"stem_width": 16, "channels": [16, 16, 24, 32]}
    if kind == "sparsedrive":
        config = SMALL_SPARSEDRIVE
        return SparseDrive(replace(config, backbone=replace(config.backbone, options=wide)))
    config = replace(SMALL_SMOKE, backbone=replace(SMALL_SMOKE.backbone, options=wide))
    return Smoke(replace(config, norm="batch", neck="light") if kind == "light" else config)


@pytest.mark.parametrize("kind", ["smoke", "light", "sparsedrive"])
def test_camera_models_learn_the_same(rng, kind):
    def differentiated():
        model, many = _camera_model(kind), kind == "sparsedrive"
        plain, batch = copy.deepcopy(model), camera_batch(rng) if many else mono_batch(rng)
        for own, space in (plain, torch.enable_grad()), (model, Workspace().active()):
            objective = (
                MultiViewObjective(own, torch.float32, 2)
                if many
                else MonoObjective(own, torch.float32)
            )
            with space, torch.random.fork_rng():
                TrainStep(objective, TrainConfig(), 10).differentiate(*batch)
        return model, plain

    assert_same_learning(differentiated)


@pytest.mark.parametrize("kind", ["smoke", "light", "sparsedrive"])
def test_camera_models_see_the_same(rng, kind):
    model = frozen(unsettled(_camera_model(kind)), torch.float32)
    batch = camera_batch(rng) if kind == "sparsedrive" else mono_batch(rng)
    with torch.inference_mode():
        expected = model.maps(batch[0] / 99, torch.float32)
        with Workspace().active():
            found = model.maps(batch[0] / 99, torch.float32)
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs, 1e-4)
        assert not ours.equal(theirs), "PyTorch's layers ran"


def test_a_detector_allocates_no_map_after_its_first_scans(rng, monkeypatch):
    detector = detector_of(CenterPoint(WIDE, 5), torch.device("cpu"), "float32", "xyzit")
    clouds, sizes, empty = [pair[0] for pair in scans(rng, WIDE)], [], np.empty

    def counted(shape, dtype=float, **options):
        sizes.append(np.prod(shape) * (dtype == np.uint8))
        return empty(shape, dtype, **options)

    def allocated():
        sizes.clear()
        with monkeypatch.context() as patch:
            patch.setattr(np, "empty", counted)
            for cloud in clouds:
                detector.detect(cloud)
        return sum(sizes)

    detector.detect(clouds[0])  # compiles
    assert allocated() > 2**20 and allocated() == 0


@pytest.mark.parametrize("name", ["repvgg_a0", "efficientvit_b0"])
def test_backbones_with_a_strided_pixel_layer_or_with_branches_learn_and_freeze(rng, name):
    backbone = Backbone(BackboneConfig(name=name), [8], pretrained=False)
    x = torch.randn(2, 64, 64, 3).permute(0, 3, 1, 2)
    with Workspace().active(), computing_in(torch.float32, x):
        backbone(x)[0].square().mean().backward()
    assert next(backbone.parameters()).grad.any()
    with torch.inference_mode():
        assert_near(frozen(backbone, torch.float32)(x)[0], backbone.eval()(x)[0], 1e-4)


def test_a_host_whose_default_type_is_float64_gets_the_same_boxes(rng):
    model, (*_, points) = CenterPoint(WIDE, 5), scans(rng, WIDE)
    found = []
    for dtype in torch.float64, torch.float32:
        torch.set_default_dtype(dtype)
        try:
            own = copy.deepcopy(model).to(dtype)
            found.append(
                detector_of(own, torch.device("cpu"), "float32", "xyzit").detect(points[0])
            )
        finally:
            torch.set_default_dtype(torch.float32)
    np.testing.assert_allclose(found[0].scores, found[1].scores, atol=1e-5)

"""Against the outputs of the CenterPoint authors' functions; see vectors/README.md."""

from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support import array, tensor

import boxwright as bw
from boxwright.geometry import Grid, wrap_angle
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.config import DecodeConfig, LossConfig
from boxwright.models.centerpoint.decoder import Decoder
from boxwright.models.centerpoint.flip import FlipTest
from boxwright.models.centerpoint.loss import Criterion
from boxwright.models.heatmap import peak_radius

pytestmark = pytest.mark.reference

GROUPS = [1, 2, 2, 1, 2, 2]
OURS = [0, 1, 2, 3, 4, 5, 8, 9, 6, 7]  # the vectors have velocity before heading
CIRCLE_RADII = tuple(np.sqrt([4, 12, 10, 1, 0.85, 0.175]).tolist())


def close(actual, expected, atol=1e-5):
    assert_allclose(array(actual), expected, rtol=1e-4, atol=atol)


def targets_of(v, boxes, labels, groups, device):
    side = round(float(v["voxel_size"][0]), 6) * int(v["stride"])
    grid = Grid.spanning(v["point_range"].astype(float).round(4), side)
    criterion = Criterion(groups, Coder(grid, velocity=True), LossConfig()).to(device)
    return criterion.targets(tensor(boxes, device), tensor(labels, device, int)), criterion


def codes_at(maps, cells):
    """(B, groups, 10, H, W) maps in the vectors' order, read at (B, groups, K) cells."""
    return maps[:, :, OURS].flatten(3).gather(3, cells[:, :, None].expand(-1, -1, 10, -1)).mT


def test_center_radius(vectors):
    v = vectors("center_radius")
    for overlap, expected in zip(v["overlap"], v["radius"], strict=True):
        close(peak_radius(*torch.tensor(v["size_cells"]).T, float(overlap)), expected)


@pytest.mark.parametrize("variant", ["voxel", "pillar", "nonsquare"])
def test_center_targets(variant, vectors, device):
    v = vectors(f"center_targets_{variant}")
    groups, valid = v["group_sizes"].tolist(), v["valid"]
    targets, _ = targets_of(v, v["boxes"][None], v["labels"][None], groups, device)
    close(targets.heat[0], v["heatmap"], atol=1e-6)
    assert (array(targets.valid).ravel() == valid).all()
    assert (array(targets.cells).ravel() == v["cell_xy"] @ [1, v["heatmap"].shape[2]])[valid].all()
    close(targets.codes[targets.valid], v["reg"][valid][:, OURS], atol=1e-4)
    # The authors truncate towards zero, and so keep a centre just below the range.
    edge, _ = targets_of(v, v["edge_box"][None], [[0]], groups, device)
    assert not edge.valid.any() and not edge.heat.any()


@pytest.mark.parametrize("name", ["center_loss", "center_loss_hard"])
def test_center_loss(name, vectors, device):
    v = vectors(name)
    targets, criterion = targets_of(v, v["boxes"], v["labels"], GROUPS, device)
    close(targets.heat, v["heatmap"], atol=1e-6)
    logits, maps = (tensor(v[key], device).requires_grad_() for key in ("heat_logits", "reg_map"))
    codes = codes_at(maps, targets.cells.mT.expand(-1, 6, -1))
    terms = criterion(logits, codes, targets)
    close(terms["heat"], v["loss_heat"])
    close(terms["box"], 0.25 * v["loss_reg"])
    total = sum(terms.values()).sum()
    total.backward()
    close(total, v["loss_total"])
    close(logits.grad, v["grad_heat"], atol=1e-6)
    close(maps.grad, v["grad_reg"], atol=1e-6)


# 24 groups of 1,000 candidates take the interpreter a minute; test_center_nms covers its kernels.
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("nms", ["circle", "rotated", "flip"])
def test_center_decode(nms, vectors, device):
    v = vectors("center_decode")
    logits, maps, side = (
        tensor(v["heat_logits"], device),
        tensor(v["reg_map"], device),
        v["cell_size"],
    )
    grid = Grid((*v["origin_xy"].tolist(), 0.0), (float(side), float(side), 1.0), logits.shape[2:])
    kind = "circle" if nms == "circle" else "rotated"
    config = DecodeConfig(nms=kind, nms_radii=CIRCLE_RADII, centre_range=v["center_limit"].tolist())
    decoder = Decoder(GROUPS, Coder(grid, velocity=True), config).to(device)
    read = partial(codes_at, maps)
    if nms == "flip":
        flip = FlipTest(decoder.coder)
        logits, read = flip.logits(logits), partial(flip.codes, read)
    found = decoder(logits, read)
    used = found.labels >= 0
    assert used.nonzero()[:, 0].tolist() == v[f"{nms}_frame"].tolist()
    assert found.labels[used].tolist() == v[f"{nms}_labels"].tolist()
    close(found.scores[used], v[f"{nms}_scores"])
    others, boxes = [0, 1, 2, 3, 4, 5, 7, 8], v[f"{nms}_boxes"]
    close(found.boxes[used][:, others], boxes[:, others], atol=1e-4)
    assert abs(wrap_angle(array(found.boxes[used][:, 6]) - boxes[:, 6])).max() < 1e-4


def test_center_nms(vectors, device):
    v = vectors("center_nms")
    boxes, scores = tensor(v["boxes"], device), tensor(v["scores"], device)
    close(bw.ops.iou_bev(boxes, boxes), v["iou_exact"], atol=1e-4)
    runs = [(bw.ops.nms_rotated(boxes, scores, 0.2), v["rotated_keep"])]
    for squared, expected in zip(v["circle_threshold"], v["circle_keep"], strict=True):
        runs.append((bw.ops.nms_circle(boxes, scores, float(squared) ** 0.5), expected))
    for kept, expected in runs:
        assert kept[:83].tolist() == expected[expected >= 0].tolist()

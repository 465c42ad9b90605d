"""SMOKE against its authors' own outputs. `vectors/README.md` describes the files."""

import numpy as np
import pytest
import torch
from support import array, tensor

import boxwright as bw
from boxwright.detectors.smoke.inputs import in_cells, view_from_image
from boxwright.geometry import mirrored_boxes, mirrored_projection, wrap_angle
from boxwright.models.heatmap import exact_radius
from boxwright.models.smoke.coder import Coder, alpha_of
from boxwright.models.smoke.config import DecodeConfig, LossConfig, SmokeConfig
from boxwright.models.smoke.decoder import pick
from boxwright.models.smoke.loss import Criterion

pytestmark = pytest.mark.reference


def close(ours, theirs, atol=1e-5):
    ours = array(ours) if torch.is_tensor(ours) else ours
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=atol)


def authors_coder():
    sizes = torch.tensor([[3.88, 1.63, 1.53], [1.78, 1.70, 0.58], [0.88, 1.73, 0.67]])
    return Coder(sizes, torch.tensor([28.01, 16.32]), size_order="lhw")


def grid_from_cam(v, device="cpu"):
    """The authors leave out the fourth column."""
    return tensor(v["image_to_grid"].astype(float) @ v["K"] @ np.eye(3, 4), device)


def targets_of(v, device):
    boxes = np.array(
        [
            mirrored_boxes(b) if flip else b
            for b, flip in zip(v["gt_boxes"], v["flipped"], strict=True)
        ]
    )
    boxes[v["gt_labels"] < 0] = 1
    # The authors divide by a plain 300, whatever the batch.
    criterion = Criterion(v["heatmap"].shape[2:], LossConfig(divisor=300 / len(boxes))).to(device)
    coder, labels = authors_coder().to(device), tensor(v["gt_labels"], device, torch.int64)
    inputs = tensor(boxes, device), labels, grid_from_cam(v, device)
    return coder, criterion, criterion.targets(coder, *inputs)


def test_radius(vectors):
    v = vectors("smoke_radius")
    close(exact_radius(*torch.tensor(v["hw"]).double().T, 0.7), v["radius"])


def test_targets(vectors, device):
    v = vectors("smoke_targets")
    (coder, _, targets), valid = targets_of(v, device), v["valid"].astype(bool)
    assert (array(targets.valid[..., 0]) == valid).all()
    assert (array(targets.cells[:, :, 0])[valid] == v["cell_xy"][valid]).all()
    assert (array(targets.radii)[valid] == v["radius"][valid]).all()
    close(targets.heat, v["heatmap"], atol=1e-6)

    boxes, labels = targets.boxes[:, :, 0], targets.labels[..., 0]
    gaps = np.linalg.norm(
        array(coder.corners(boxes))[:, :, None] - v["corners"][:, :, :, None], axis=-1
    )
    assert gaps.min(-1)[valid].max() < 1e-4
    codes = coder.encode(boxes, labels, grid_from_cam(v, device)[:, None]).codes
    close(array(codes)[valid], v["ideal_code"][valid], atol=1e-4)


def test_mirroring_and_the_resize(vectors):
    v = vectors("smoke_targets")
    for k, (matrix, size) in enumerate(
        zip(v["P2"].astype(float), v["image_wh"].tolist(), strict=True)
    ):
        close(
            (mirrored_projection(matrix, size[0]) if v["flipped"][k] else matrix)[:, :3], v["K"][k]
        )
        if not (v["flipped"][k] or v["shift_scaled"][k]):
            # The horizon at which Boxwright's window is centred, as the authors' always is.
            horizon = 0.5 + (matrix[1, 2] - size[1] / 2) * 1280 / size[0] / 384
            config = SmokeConfig(classes=("Car",), horizon=horizon)
            view = view_from_image(bw.Camera(matrix, np.eye(4), size), config)
            close(in_cells(view, config), v["image_to_grid"][k], atol=1e-4)


def test_loss(vectors, device):
    v = vectors("smoke_targets") | vectors("smoke_loss")
    coder, criterion, targets = targets_of(v, device)
    inputs = [tensor(v[name], device).requires_grad_() for name in ("heat_logits", "code")]
    taught = tensor(~v["shift_scaled"].astype(bool), device, torch.bool)
    assert (array(targets.valid[..., 0] & taught[:, None]) == v["reg_mask"]).all()
    terms = criterion(coder, *inputs, targets, grid_from_cam(v, device), taught)
    for ours, theirs in zip(terms.values(), ["heat", "yaw", "size", "location"], strict=True):
        close(ours, v[f"loss_{theirs}"])
    by_heat, by_code = torch.autograd.grad(sum(terms.values()), inputs)
    close(by_heat, v["grad_heat"], atol=1e-6)
    close(by_code, v["grad_code"], atol=1e-6)


def test_decode(vectors):
    v = vectors("smoke_decode")
    maps, read = torch.tensor(v["code_map"]).flatten(2).mT, []

    def codes_at(cells):
        read.append(maps.gather(1, cells[..., None].expand(-1, -1, 8)))
        return read[0]

    found = pick(
        authors_coder(), torch.tensor(v["heat_logits"]), codes_at, grid_from_cam(v), DecodeConfig()
    )
    shown = found.labels >= 0
    assert shown.nonzero()[:, 0].tolist() == v["out_frame"].tolist()
    assert found.labels[shown].tolist() == v["out_label"].tolist()
    close(found.scores[shown], v["out_score"])
    close(found.boxes[shown][:, :6], v["out_box"][:, :6], atol=1e-4)
    close(wrap_angle(array(found.boxes[shown])[:, 6] - v["out_box"][:, 6]), 0, atol=1e-4)
    close(wrap_angle(array(alpha_of(read[0])[shown]) - v["out_alpha"]), 0, atol=1e-4)

    forwards = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])
    for frame, box, outline in zip(
        v["out_frame"], array(found.boxes[shown]), v["out_box2d"], strict=True
    ):
        camera = bw.Camera(v["K"][frame] @ np.eye(3, 4), forwards, tuple(v["image_wh"][frame]))
        corners = bw.geometry.corners(camera.boxes_from_camera(box[None].astype(float)))
        close(camera.clip(camera.outlines(corners)), camera.clip(outline[None]), atol=1e-2)

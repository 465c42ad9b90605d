import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import SETTINGS, random_boxes
from torch.nn import functional
from torch.testing import assert_close

import boxwright as bw
from boxwright.geometry import Grid, wrap_angle
from boxwright.models.centerpoint.config import SecondStageConfig
from boxwright.models.centerpoint.second_stage import (
    SecondStage,
    features_under,
    refined,
    residuals,
    sampled,
)
from boxwright.models.detections import Detections

GRID = Grid.spanning((-8, -4, -3, 8, 4, 3), 0.5)


def test_features_are_read_at_the_centre_and_the_sides(rng):
    maps, boxes = torch.randn(2, 3, *GRID.shape), torch.zeros(2, 2, 7)
    boxes[:] = torch.tensor([[1.1, 0.3, 0, 4, 2, 1, math.pi / 2], [7.9, -9, 0, 0, 0, 1, 0]])
    points = [[[1.1, 0.3], [1.1, 2.3], [1.1, -1.7], [0.1, 0.3], [2.1, 0.3]], [[7.9, -9]] * 5]
    places = (torch.tensor(points) + torch.tensor([8, 4])) / torch.tensor([15.5, 7.5]) * 2 - 1
    expected = functional.grid_sample(maps, places.expand(2, 2, 5, 2), "bilinear", "border", True)
    assert_close(features_under(maps, boxes, GRID), expected.permute(0, 2, 3, 1).flatten(2))


def test_refining_inverts_the_residuals_up_to_a_half_turn(rng):
    proposals, boxes = (torch.tensor(random_boxes(rng, 50)) for _ in "ab")
    boxes[:, 3:6] += 1
    changes = residuals(proposals, boxes)
    assert changes[:, 6].abs().max() <= math.pi / 2
    back = refined(proposals, changes)
    assert_close(back[:, :6], boxes[:, :6])
    assert abs(wrap_angle(2 * (back - boxes)[:, 6].numpy())).max() < 1e-9
    left = torch.tensor([[0, 0, 0, 1, 1, 1, math.pi / 2], [0, 1, 0, 1, 1, 1, math.pi / 2]])
    assert residuals(*left)[:2].tolist() == pytest.approx([1, 0], abs=1e-6)


@pytest.mark.parametrize(
    ("have", "drawn"),
    [
        ((90, 90, 90), (64, 51, 13)),
        ((8, 200, 90), (8, 96, 24)),
        ((8, 10, 3), (8, 10, 110)),
        ((8, 10, 0), (8, 120, 0)),
        ((8, 0, 0), (128, 0, 0)),
        ((0, 0, 5), (0, 0, 128)),
    ],
)
def test_samples_are_drawn_by_overlap(have, drawn, rng):
    overlaps = torch.tensor(rng.permutation(np.repeat([0.7, 0.3, 0.05, 0.9], [*have, 20])))[None]
    rows = sampled(overlaps, overlaps < 0.8, 128)[0]
    for value, present, count in zip((0.7, 0.3, 0.05), have, drawn, strict=True):
        chosen = rows[overlaps[0, rows] == value]
        assert (len(chosen), len(chosen.unique())) == (count, min(count, present))


def test_it_learns_to_mend_and_to_judge_boxes(rng):
    stage = SecondStage(4, GRID, SecondStageConfig(True, 16, 8, dropout=0))
    maps, truth = torch.randn(2, 4, *GRID.shape), torch.tensor([2, 1, 0, 4, 2, 1, 0.5])
    # A near box, a far one, and an exact one of another class. The second frame has none.
    boxes = torch.stack([truth + 0.1, truth * torch.tensor([-2, -2, 1, 1, 1, 1, 1]), truth])
    labels = torch.tensor([[0, 0, 1], [-1, -1, -1]])
    found = Detections(boxes.repeat(2, 1, 1), torch.full((2, 3), 0.64), labels)
    optimiser = torch.optim.Adam(stage.parameters(), 0.01)
    for step in range(200):
        optimiser.param_groups[0]["lr"] = 0.02 * (1 - step / 200)
        optimiser.zero_grad()
        terms = stage.train(step < 100).losses(maps, found, truth.repeat(2, 1, 1), labels[:, :1])
        sum(terms.values()).backward()
        optimiser.step()
    better = stage.eval()(maps, found)
    assert_close(better.boxes[0, 0], truth, atol=0.02, rtol=0)
    aim = 2 * bw.ops.iou_3d(boxes[:1], truth[None]).item() - 0.5
    assert better.scores[0].tolist() == pytest.approx([0.8 * aim**0.5, 0, 0], abs=0.05)


def test_it_trains_on_a_finished_first_stage_and_leaves_that_alone(
    run, model_file, streets, tmp_path
):
    command = "train", "centerpoint-kitti-small", streets, "--out", tmp_path / "two"
    assert "model.pillar_size" in run(*command, "--first-stage", model_file, status=2)
    assert "--first-stage" in run(*command, "--set", "model.second_stage.enabled=true", status=2)
    run(*command, *SETTINGS, "--first-stage", model_file.parent)
    one, two = load_file(model_file), load_file(tmp_path / "two/model.safetensors")
    assert_close({name: two[name] for name in one}, one, rtol=0, atol=0)
    assert two["second_stage.change.bias"].shape == (7,)
    frame = bw.open_dataset(streets)[0]
    before, after = (bw.load(path).detect(frame) for path in (model_file, tmp_path / "two"))
    assert len(before) == len(after) and after.scores[0] != before.scores[0]
    run("predict", tmp_path / "two", streets, "--flip", "--out", tmp_path / "results")
    assert len(bw.load(tmp_path / "two", flip=True).detect(np.empty((0, 4)))) == 0

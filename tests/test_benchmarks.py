"""The benchmarks compare like with like. Nothing is timed here."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import boxwright as bw
from benchmarks import gpu, peers, plain, workloads
from benchmarks.cases import CASES
from benchmarks.targets import TARGETS
from boxwright.detectors.recipes import load_recipe
from boxwright.models.centerpoint.model import CenterPoint


def test_the_peers_give_our_answers(rng):
    pytest.importorskip("cv2")
    pytest.importorskip("torchvision", "0.29")  # for rotated boxes
    boxes, scores = torch.tensor(workloads.clustered(rng, 200)).float(), torch.rand(200)
    assert_close(
        peers.torchvision_iou(boxes, boxes), bw.ops.iou_bev(boxes, boxes), rtol=0, atol=1e-3
    )
    for nms in peers.opencv_nms, peers.torchvision_nms:
        assert nms(boxes, scores, 0.2).tolist() == bw.ops.nms_rotated(boxes, scores, 0.2).tolist()


@pytest.mark.parametrize("config", workloads.NETWORKS.values())
def test_the_baseline_is_a_network_of_the_same_size(config):
    models = plain.PlainCenterPoint(config, 5), CenterPoint(config, 5)
    assert len({sum(p.numel() for p in model.parameters()) for model in models}) == 1


def test_both_decoders_find_the_same_boxes(rng, monkeypatch):
    pytest.importorskip("torchvision", "0.29")  # for rotated boxes
    logits, codes = workloads.maps(rng, 1, dense=False)
    logits += 1e-3 * torch.randn_like(logits)  # equal scores may be taken in any order
    monkeypatch.setattr(workloads, "maps", lambda *_: (logits, codes))
    monkeypatch.setattr(peers, "opencv_nms", peers.torchvision_nms)
    ours, theirs = (make(rng, torch.device("cpu"))() for make in CASES["decode-sparse"].values())
    assert_close(ours.boxes[ours.labels >= 0][:, :7], torch.cat(theirs))


def test_both_set_losses_give_the_same_gradients():
    gradients = []
    for make in CASES["match-and-loss"].values():
        torch.manual_seed(0)
        gradients.append(make(np.random.default_rng(0), torch.device("cpu"))())
    assert_close(*gradients)


def test_the_parts_of_make_gpu_hold_every_target():
    groups = [part.args[0] for part in gpu.PARTS.values() if getattr(part, "func", 0) is gpu.rows]
    assert sorted(case for group in groups for case in group) == sorted(TARGETS)
    assert set(TARGETS) <= set(CASES)


def test_a_trace_counts_launches_bytes_waits_and_memory():
    tracing = pytest.importorskip("benchmarks.tracing")  # it needs Triton
    with tracing.Trace().installed() as trace:
        x = torch.empty(2**20, device=tracing.GPU)
        total = (x + x.view(-1)).sum()
        total.item()
        bw.ops.iou_bev(x[:70].view(10, 7), x[:70].view(10, 7))
    assert [cost.name for cost in trace.launches] == ["add", "sum", "_iou_pairwise"]
    assert trace.launches[0].bytes == 12 * 2**20 and trace.waits == 1
    assert trace.most_live == pytest.approx(8 * 2**20, abs=512)


def test_growing_shapes_take_little_more_memory_than_one_step():
    footprints = pytest.importorskip("benchmarks.footprints")
    recipe, scan = load_recipe("centerpoint-kitti"), torch.empty(1, 120_000, 4)
    step = footprints.peak(recipe, torch.bfloat16, scan, [1], steps=1)
    assert step < footprints.peak(recipe, torch.bfloat16, scan, footprints.GROWTH) < 1.25 * step

"""SparseDrive against its authors' own outputs. `vectors/README.md` describes the files."""

from functools import partial

import numpy as np
import pytest
import torch
from support import SMALL_SPARSEDRIVE, array, tensor

import boxwright as bw
from boxwright.models.sparsedrive import (
    DeformableAggregation,
    LossConfig,
    Matcher,
    SetLoss,
    anchors,
    encode,
)
from boxwright.models.sparsedrive.aggregation import key_points, project
from boxwright.models.sparsedrive.config import DecodeConfig, MemoryConfig
from boxwright.models.sparsedrive.decoder import rank
from boxwright.models.sparsedrive.memory import Memory, Motion

pytestmark = pytest.mark.reference

CLASSES = SMALL_SPARSEDRIVE.classes


def close(ours, theirs, atol=1e-5):
    np.testing.assert_allclose(array(ours), theirs, rtol=1e-4, atol=atol)


@pytest.fixture
def load(vectors):
    """A file's arrays, and the same as tensors."""

    def both(name, device="cpu"):
        v = vectors(f"sparse_{name}")
        t = {key: torch.tensor(values, device=device) for key, values in v.items()}
        return v, {key: x.long() if x.dtype == torch.int32 else x for key, x in t.items()}

    return both


@pytest.mark.parametrize(("name", "prefix"), [("matcher", ""), ("matcher_nan", "zeroed_")])
def test_matcher(name, prefix, load, device):
    (v, t), matcher = load(name, device), Matcher(CLASSES).to(device)
    logits, predicted, labels, targets = (
        t["cls_logits"],
        t["box_pred"],
        t["gt_labels"],
        encode(t["gt_boxes"]),
    )
    real, factors = v["gt_labels"] >= 0, matcher.label_weights(labels, targets)
    close(
        matcher.class_cost(logits, labels)[labels >= 0], v[f"{prefix}cls_cost"].swapaxes(1, 2)[real]
    )
    close(
        matcher.box_cost(predicted, targets, factors)[labels >= 0],
        v[f"{prefix}box_cost"].swapaxes(1, 2)[real],
    )
    queries = array(matcher(logits, predicted, labels, targets))
    assert (queries == v[f"{prefix}query_of_gt"]).all()
    at = np.nonzero(real)[0], queries[real]
    assert (v[f"{prefix}cls_target"][at] == v["gt_labels"][real]).all()
    close(targets[labels >= 0].nan_to_num(), v[f"{prefix}box_target"][at])
    close(factors[labels >= 0], v[f"{prefix}reg_weights"][at] * np.isfinite(array(targets)[real]))


@pytest.mark.parametrize("detached", [False, True])
def test_loss(detached, load, device):
    v, t = load("loss", device)
    inputs = [t[name].requires_grad_() for name in ("cls_logits", "box_pred", "quality_logits")]
    criterion, targets = (
        SetLoss(CLASSES, LossConfig(detach_centerness=detached)).to(device),
        encode(t["gt_boxes"]),
    )
    before = targets.clone()
    terms = criterion(*inputs, t["gt_labels"], targets)
    assert torch.equal(targets, before)
    for ours, theirs in zip(terms.values(), ["cls", "box", "cns", "yns"], strict=True):
        close(ours, v[f"loss_{theirs}"])
    gradients = torch.autograd.grad(sum(terms.values()), inputs)
    names = "grad_cls", "grad_box" + "_detached" * detached, "grad_quality"
    for ours, name in zip(gradients, names, strict=True):
        close(ours, v[name], atol=1e-6)

    queries = t["query_of_gt"].clamp(min=0)
    facing = criterion.facing(
        anchors.rows_of(inputs[1], queries)[..., :10], t["gt_labels"], targets
    )
    frames, taught = np.nonzero(v["reg_mask"])
    slots = (v["query_of_gt"][frames] == taught[:, None]).argmax(1)
    close(facing[frames, slots], v["box_target_reversed"])


@pytest.mark.parametrize("kind", ["det", "track"])
def test_decode(kind, load):
    v, t = load("decode")
    config = DecodeConfig(keep=int(v["top_k"]), track_probability=0)
    inputs = t["cls_logits"], t["box_pred"], t["quality_logits"]
    found = rank(*inputs, config, tracks=kind == "track")
    close(found.boxes, v[f"{kind}_boxes"][..., :9])
    close(found.scores, v[f"{kind}_scores"])
    assert (array(found.labels) == v[f"{kind}_labels"]).all()
    if kind == "track":
        assert (array(found.queries) == v["track_query"]).all()
        # The threshold applies to each box's own probability.
        own = t["cls_logits"].amax(2).sigmoid().gather(1, found.queries)
        config = DecodeConfig(keep=config.keep, track_probability=float(own.median()))
        assert torch.equal(rank(*inputs, config, tracks=True).labels >= 0, own >= own.median())


def test_keypoints(load):
    v, t = load("keypoints")
    fixed = DeformableAggregation(8).fixed.expand(*t["anchor"].shape[:2], -1, -1)
    points = key_points(t["anchor"], torch.cat([fixed, t["learned_logits"].sigmoid() - 0.5], 2))
    close(points, v["key_points"])
    uv = project(points, t["projection"][:, :, :3], v["image_wh"][0, 0].tolist()).permute(
        0, 3, 1, 2, 4
    )
    rows = v["projection"][:, :, None, None, 2]
    ahead = (rows[..., :3] * v["key_points"][:, None]).sum(-1) + rows[..., 3] > 0.5
    close(uv[ahead], v["uv"][ahead])
    inside = [((x > 0) & (x < 1)).all(-1) for x in (array(uv), v["uv"])]
    assert (inside[0] == inside[1]).all()


def test_aggregation(load, device):
    v, t = load("aggregation", device)
    names = "uv", "weights", "feat0", "feat1", "feat2"
    uv, weights, *maps = inputs = [t[name].requires_grad_() for name in names]
    out = bw.ops.aggregate(maps, uv, weights)
    close(out, v["kernel_out"])
    for name, ours in zip(names, torch.autograd.grad(out, inputs, t["grad_out"]), strict=True):
        close(ours, v[f"kernel_grad_{name}"], atol=5e-5 if name == "uv" else 1e-5)


def test_aggregation_layer(load, device):
    v, t = load("aggregation_layer", device)
    levels, groups = v["attention"].shape[-2:]
    layer = DeformableAggregation(v["feature"].shape[2], levels, groups).to(device).eval()
    names = {
        "camera.0": "cam_fc1",
        "camera.2": "cam_ln1",
        "camera.3": "cam_fc2",
        "camera.5": "cam_ln2",
    }
    parts = (key.rpartition(".") for key in layer.state_dict())
    layer.load_state_dict({f"{a}.{b}": t[f"param_{names.get(a, a)}_{b}"] for a, _, b in parts})
    features, embeddings, matrices = t["feature"], t["anchor_embed"], t["projection"][:, :, :3]
    close(layer.attention(features + embeddings, matrices), v["attention"], atol=1e-6)
    images = [t["feat0"], t["feat1"]], matrices, v["image_wh"][0, 0].tolist()
    close(layer(features, embeddings, t["anchor"], *images), v["out"])


def test_temporal(load):
    v, t = load("temporal")
    close(anchors.moved(t["anchor"], t["prev_to_cur"], t["dt"]), v["projected"])


def test_bank(load):
    (v, t), floats = load("bank"), partial(tensor, device="cpu")
    config = MemoryConfig(size=int(v["num_kept"]))
    memory = Memory.blank(1, config.size, v["first_feature"].shape[2])
    poses, times = v["pose"].astype(float), v["timestamp"].astype(float)
    for k in range(len(times)):
        motion = floats([np.linalg.inv(poses[k]) @ poses[k - 1]]), floats([times[k] - times[k - 1]])
        memory, interval = memory.recalled(Motion(*motion), config)
        merged = memory.merged(
            *(t[f"first_{name}"][k, None] for name in ("feature", "anchor", "logits"))
        )
        memory, ids = memory.updated(*merged, t["last_logits"][k, None], config)
        close(interval[0], v["dt_used"][k])
        close(merged[0][0], v["merged_feature"][k])
        close(merged[1][0], v["merged_anchor"][k], atol=1e-4)  # the authors' poses are float32
        close(memory.confidence[0], v["kept_confidence"][k])
        assert (array(ids[0]) == v["ids"][k]).all()

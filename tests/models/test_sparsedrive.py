"""The parts of SparseDrive that the reference vectors do not cover."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from support import SMALL_SPARSEDRIVE, TINY_CAMERA, camera_batch, random_boxes
from torch.testing import assert_close

from boxwright.detectors.images import transform_colours
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.sparsedrive.batches import ClipBatch
from boxwright.detectors.sparsedrive.method import MultiViewObjective
from boxwright.geometry import rotation_z
from boxwright.models.layers import frozen
from boxwright.models.sparsedrive import LossConfig, Matcher, SetLoss, anchors, decode, encode
from boxwright.models.sparsedrive.aggregation import project
from boxwright.models.sparsedrive.config import DecodeConfig, DenoisingConfig
from boxwright.models.sparsedrive.decoder import inherit, rank
from boxwright.models.sparsedrive.denoising import Denoiser, Noisy, visibility
from boxwright.models.sparsedrive.depth import DepthLoss
from boxwright.models.sparsedrive.head import Head
from boxwright.models.sparsedrive.layers import Attention, Refinement
from boxwright.models.sparsedrive.memory import Motion
from boxwright.models.sparsedrive.model import SparseDrive, Views
from boxwright.models.sparsedrive.priors import clustered, spread

CLASSES = SMALL_SPARSEDRIVE.classes


def labelled(rng, frames=2, count=6):
    boxes = np.hstack([random_boxes(rng, frames * count, 30), rng.normal(size=(frames * count, 2))])
    targets = encode(torch.tensor(boxes).float().view(frames, count, 9))
    return torch.tensor(rng.integers(10, size=(frames, count))), targets


def test_the_head_has_the_published_parameter_counts():
    head = Head(load_recipe("sparsedrive-nuscenes").model)
    layer = head.layers[1]
    parts = (
        head,
        head.embedding,
        layer.aggregation,
        layer.feed_forward,
        layer.mutual,
        layer.refinement,
    )
    counts = [sum(p.numel() for p in part.parameters()) for part in parts]
    # The feed-forward part holds the norm that follows it.
    assert counts == [21_072_516, 71_392, 247_474, 920_064 + 512, 1_050_624, 535_330]


def test_decode_inverts_encode(rng):
    _, targets = labelled(rng)
    assert_close(encode(decode(targets)), targets)
    assert encode(decode(targets)[..., :7])[..., 8:].isnan().all()


def test_a_remembered_heading_turns_with_the_vehicle():
    turns = torch.eye(4).repeat(2, 1, 1)
    turns[1, :3, :3] = torch.tensor(rotation_z(np.pi / 2))
    old = torch.tensor([0, 0, 0, 0, 0, 0, 0.6, 0.8, 0, 0, 0]).expand(2, 1, 11)
    assert_close(
        anchors.moved(old, turns, torch.zeros(2))[:, 0, 6:8],
        torch.tensor([[0.6, 0.8], [0.8, -0.6]]),
    )


def test_a_point_behind_the_camera_is_not_seen():
    uv = project(
        torch.tensor([[[[1e-4, 1e-4, -5.0], [1, 1, 2]]]]), torch.eye(3, 4)[None, None], (20, 20)
    )
    assert_close(uv[0, 0, :, 0], torch.tensor([[-1, -1], [0.025, 0.025]]))


def test_layers_are_matched_and_scored_as_if_one_by_one(rng):
    (labels, targets), criterion = labelled(rng), SetLoss(CLASSES)
    predicted = torch.randn(3, 2, 9, 10), 9 * torch.randn(3, 2, 9, 11), torch.randn(3, 2, 9, 2)
    each = [criterion(*layer, labels, targets) for layer in zip(*predicted, strict=True)]
    assert_close(
        criterion(*predicted, labels, targets), {k: sum(t[k] for t in each) for k in each[0]}
    )


@pytest.mark.parametrize(("queries", "count"), [(4, 6), (9, 0)])
def test_more_labels_than_queries_or_none(queries, count, rng):
    labels, targets = labelled(rng, count=count)
    logits, predicted = torch.randn(2, queries, 10), torch.randn(2, queries, 11, requires_grad=True)
    matched = Matcher(CLASSES)(logits, predicted, labels, targets)
    assert (matched >= 0).sum(1).tolist() == [min(queries, count)] * 2
    terms = SetLoss(CLASSES)(logits, predicted, None, labels, targets)
    assert list(terms) == ["class", "box"] and sum(terms.values()).isfinite()


def test_unknown_velocities_get_no_gradient_and_objects_have_their_own_weights(rng):
    labels, targets = labelled(rng, frames=1)
    labels[0, 0], targets[0, :2, 8:] = CLASSES.index("traffic_cone"), torch.nan
    predicted = (torch.nn.functional.pad(targets.nan_to_num(), (0, 1)) + 0.1).requires_grad_()
    weights = torch.tensor([1, 1, 1, 1, 0.5, 3])[None, :, None]
    criterion = SetLoss(CLASSES, LossConfig(by_class={}, no_front=()))
    for loss in SetLoss(CLASSES), criterion:
        box = loss(torch.zeros(1, 6, 10), predicted, None, labels, targets, weights)["box"]
        (gradient,) = torch.autograd.grad(box, predicted)
        assert gradient.isfinite().all() and not gradient[0, :2, 8:].any()
    assert_close(gradient[0, 2:, 8], weights[0, 2:, 0] * 0.25 / 6)


def test_the_classes_with_no_front_are_a_choice(rng):
    labels, targets = labelled(rng, frames=1, count=1)
    backwards = torch.nn.functional.pad(targets * torch.tensor([1] * 6 + [-1, -1, 1, 1]), (0, 1))
    inputs = torch.zeros(1, 1, 10), backwards, torch.full((1, 1, 2), 9.0), labels * 0, targets
    usual, free = (SetLoss(CLASSES, LossConfig(no_front=n))(*inputs) for n in ((), ("car",)))
    assert (
        free["box"] == 0 and free["yawness"] < 1e-6 and usual["box"] > 0.4 and usual["yawness"] > 8
    )


def test_suppression_follows_the_weighted_score_within_a_class():
    predicted, logits = torch.zeros(1, 3, 11), torch.tensor([[[3.0, -9], [1, -9], [-9, 0]]])
    quality = torch.tensor([[[-2.0, 0], [2, 1], [0, 0]]])
    found = rank(logits, predicted, quality, DecodeConfig(keep=3, nms_iou=0.5), tracks=False)
    assert found.queries.tolist() == [[1, 2, 0]] and found.labels.tolist() == [[0, 1, -1]]
    assert_close(found.quality[0, 0], quality[0, 1].sigmoid())


def test_a_track_goes_on_when_a_newer_query_suppresses_its_own():
    predicted, logits = torch.zeros(1, 5, 11), torch.full((1, 5, 2), -9.0)
    predicted[0, :, 0] = torch.tensor([0, 0.2, 0.1, 30, 0.3])
    logits[0, range(5), [0, 0, 0, 0, 1]] = torch.tensor([5.0, 4, 3, 2, -3])
    found = rank(logits, predicted, torch.zeros(1, 5, 2), DecodeConfig(nms_iou=0.1), tracks=True)
    ids, remembered = inherit(found, torch.tensor([[90, 7, 8, 91, 1]]), torch.tensor([[7, 90, 3]]))
    assert found.labels.tolist() == [[0, -1, -1, 0, -1]]
    assert ids.tolist() == [[7, 90, 8, 91, 1]] and remembered.tolist() == [[90, 7, 3]]


def test_attention_is_torchs_own_with_the_queries_added(rng):
    ours, theirs = Attention(16, 4, 0), torch.nn.MultiheadAttention(16, 4, batch_first=True)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    q, k, v = torch.randn(2, 5, 16), torch.randn(2, 7, 16), torch.randn(2, 7, 16)
    assert_close(ours(q, k, v, None), q + theirs(q, k, v)[0])


def test_polar_corrections_turn_with_the_scene(rng):
    layer, located, before = (
        Refinement(8, 1, polar=True),
        torch.randn(1, 4, 8),
        9 * torch.randn(1, 4, 11),
    )
    turn = torch.eye(4)[None]
    turn[0, :3, :3] = torch.tensor(rotation_z(1.0))
    still, half = torch.zeros(1), torch.full((1,), 0.5)
    after = layer(located, anchors.moved(before, turn, still), half)
    assert_close(after, anchors.moved(layer(located, before, half), turn, still))


def test_each_group_pairs_one_noisy_anchor_with_each_label(rng):
    config, (labels, targets) = DenoisingConfig(groups=3, labels=8), labelled(rng)
    labels[0, 4:], targets[1, 0, 8:], objects = -1, torch.nan, torch.arange(12).view(2, 6)
    noisy = Denoiser(config, 4, SetLoss(CLASSES)).draw(labels, targets, objects)
    assert noisy.anchors.isfinite().all() and noisy.real.sum(1).tolist() == [3 * 8, 3 * 12]
    assert not (noisy.objects[~noisy.real] >= 0).any()
    for group in noisy.objects[0].view(3, 16):
        assert sorted(group[group >= 0].tolist()) == [0, 1, 2, 3]
    gaps = (
        noisy.anchors[0].view(3, 2, 8, 11)[:, :, :4, :10] - targets[0, :4]
    ).abs() / torch.tensor(config.noise)
    assert gaps[:, 0].max() <= 1.001 and gaps[:, 1].min() >= 0.999 and gaps[:, 1].max() <= 2.001


def test_a_remembered_noisy_query_follows_its_object_or_becomes_background(rng):
    (labels, targets), denoiser = (
        labelled(rng, 1, 2),
        Denoiser(DenoisingConfig(), 4, SetLoss(CLASSES)),
    )
    noisy = Noisy(
        None, None, torch.tensor([[70, 50, -1, 70]]), torch.tensor([[True] * 3 + [False]])
    )
    logits = torch.full((1, 1, 4, 10), -30.0)
    logits[0, 0, 0, labels[0, 1]], logits[0, 0, 3] = 30, 30
    predicted = torch.nn.functional.pad(targets[0, 1], (0, 1)).repeat(1, 1, 4, 1)
    predicted[..., 0] += torch.tensor([3.0, 100, 100, 100])
    losses = denoiser.losses(logits, predicted, noisy, labels, targets, torch.tensor([[60, 70]]))
    assert_close(losses, torch.tensor([0, 0.25 * 2 * 3 / 3]))


def test_groups_see_only_their_own_real_queries():
    seen = visibility(2, torch.tensor([[True, False, True, True]]), 2)[0]
    assert [row.nonzero().ravel().tolist() for row in seen] == [
        [0, 1],
        [0, 1],
        [2],
        [2, 3],
        [4, 5],
        [4, 5],
    ]


def test_depth_counts_the_nearest_return_of_cells_that_have_one():
    loss, nearest = DepthLoss(1, 2), torch.tensor([[[4.0, 90], [torch.inf, 10]]])
    for parameter in loss.parameters():
        torch.nn.init.zeros_(parameter)
    value = loss([torch.ones(1, 1, 2, 2), torch.ones(1, 1, 1, 1)], nearest, torch.tensor([500.0]))
    assert value.item() == pytest.approx(((1 + 55 + 5) / 3 + 1) / 2)


def test_anchors_follow_the_boxes_and_are_filled_out_when_those_are_few(rng):
    places = np.array([[10, 0, -1], [-20, 5, 0], [0, 30, -2]])
    many = clustered(places.repeat(400, 0) + rng.normal(0, 0.5, (1200, 3)), 30, 55, seed=0)
    assert np.linalg.norm(many[:, None] - places, axis=2).min(1).max() < 2
    few = clustered(places.repeat(5, 0).astype(float), 200, 55, seed=0)
    assert (
        sorted(few[:3].tolist()) == sorted(places.tolist()) and (few[3:] == spread(197, 55)).all()
    )
    probes = rng.uniform(-38, 38, (500, 2))
    assert np.linalg.norm(probes[:, None] - few[:, :2], axis=2).min(1).max() < 7


@pytest.fixture
def model(rng):
    """With weights at which every part matters."""
    model = SparseDrive(SMALL_SPARSEDRIVE).eval()
    for name, parameter in model.head.named_parameters():
        if ".weights." in name:
            torch.nn.init.normal_(parameter, 0, 0.3)
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            torch.nn.init.uniform_(module.weight, 0.5, 1)
            torch.nn.init.uniform_(module.running_var, 0.5, 1)
    return model


def views_of(batch):
    return Views(transform_colours(*batch[:2]), batch[2])


def test_a_slot_at_a_new_scene_equals_a_fresh_model(model, rng):
    first, second = (views_of(camera_batch(rng, frames=3)) for _ in "ab")
    still, blank = torch.eye(4).repeat(3, 1, 1), model.blank_memory(3)[0]
    *_, memory = model(first, Motion(still, torch.full((3,), 0.5)), blank)
    memory.features[2] = torch.nan
    motion = Motion(still, torch.tensor([0.5, 700, torch.nan]))
    (warm, ids, _), (fresh, _, _) = (model(second, motion, past) for past in (memory, blank))
    assert_close([x[1:] for x in warm], [x[1:] for x in fresh])
    assert not torch.allclose(warm.scores[0], fresh.scores[0])
    assert torch.isin(ids[0], memory.ids[0]).any() and ids[1:].min() >= 24


def test_cameras_may_come_in_any_order_and_padding_plays_no_part(model, rng):
    views, motion = views_of(camera_batch(rng, frames=1)), Motion(torch.eye(4)[None], torch.ones(1))
    others = Views(*(values[:, [2, 0, 1, 1]] for values in views))
    others.image_from_lidar[:, 3] = 0
    assert_close(*(model(v, motion, model.blank_memory(1)[0])[0].scores for v in (views, others)))


def test_freezing_keeps_the_results(model, rng):
    inputs = views_of(camera_batch(rng, frames=1)), Motion(torch.eye(4)[None], torch.ones(1))
    folded, blank = frozen(model, torch.float32), model.blank_memory(1)[0]
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in folded.modules())
    scores = model(*inputs, blank)[0].scores
    assert_close(folded(*inputs, blank)[0].scores, scores)
    half = frozen(model, torch.bfloat16)(*inputs, blank, torch.bfloat16)[0].scores
    assert_close(half[0, 0], scores[0, 0], rtol=0.1, atol=0)


def test_noisy_queries_never_leak_into_the_ordinary_ones(model, rng):
    plain = SparseDrive(replace(SMALL_SPARSEDRIVE, denoising=DenoisingConfig(groups=0))).eval()
    plain.load_state_dict(model.state_dict())
    objectives = [MultiViewObjective(m, torch.float32, 2) for m in (model, plain)]
    for batch in camera_batch(rng), camera_batch(rng):
        with_noise, without = (objective(ClipBatch(*batch)) for objective in objectives)
        assert_close({name: with_noise[name] for name in without}, without)
    assert with_noise["denoising_box"] > 0 and objectives[0].state["noisy.features"].any()


@pytest.mark.parametrize(
    "change", [[], ["model.memory.size=0"], ["model.head.layers=1"], ["model.loss.depth_weight=0"]]
)
def test_every_loss_is_finite_even_in_a_frame_with_no_labels(change, rng):
    model, batch = (
        SparseDrive(load_recipe("sparsedrive-nuscenes", TINY_CAMERA + change).model),
        camera_batch(rng),
    )
    objective = MultiViewObjective(model, torch.float32, 2)
    for frames in 0, slice(None):
        batch[-2][frames] = -1
        sum(objective(ClipBatch(*batch)).values()).backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)

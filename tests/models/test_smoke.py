"""The parts of SMOKE that the reference vectors do not cover."""

import doctest
import tarfile

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from numpy.testing import assert_allclose
from support import SMALL_SMOKE, TESTS, mono_batch, tensor
from torch.testing import assert_close

import boxwright as bw
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.smoke.batches import MonoBatch
from boxwright.detectors.smoke.inputs import in_cells, view_from_image
from boxwright.detectors.smoke.method import MonoObjective
from boxwright.geometry import mirrored_boxes, mirrored_projection, transform_points, wrap_angle
from boxwright.layouts.kitti import rows as kitti
from boxwright.models.image.config import BackboneConfig
from boxwright.models.layers import frozen
from boxwright.models.smoke.coder import Coder, alpha_of
from boxwright.models.smoke.config import CodeConfig, LossConfig
from boxwright.models.smoke.loss import Criterion
from boxwright.models.smoke.model import Smoke
from boxwright.models.smoke.priors import fitted_coder
from boxwright.ops.deformable import deform_conv

GRID = torch.tensor([[180.0, 0, 160, 11], [0, 180, 44, 0.05], [0, 0, 1, 0.003]])
CAR = torch.tensor([2, 1.5, 20, 4, 1.5, 1.7, 0.3])


def coder(**options):
    return Coder(torch.tensor([[3.9, 1.5, 1.6]]), torch.tensor([25.0, 12]), **options)


def test_the_published_parameter_counts():
    model = Smoke(load_recipe("smoke-kitti").model)
    counts = [
        sum(p.numel() for p in part.parameters())
        for part in (model.backbone, model.neck, model.head)
    ]
    assert counts == [15_229_104, 3_940_336, 299_275]
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules())


def test_every_real_label_comes_back_from_its_code(real_data, tmp_path, capsys):
    with tarfile.open(real_data("kitti-val.tar.xz")) as archive:
        archive.extractall(
            tmp_path, (m for m in archive if "/results/" not in m.name), filter="data"
        )
    dataset = bw.open_dataset(tmp_path / "kitti-val", "trainval")
    config, rows = replace(load_recipe("smoke-kitti").model, classes=kitti.CLASSES), []
    assert len(dataset) == 7481
    for frame in dataset:
        camera = frame.cameras["image_2"]
        view = view_from_image(camera, config) @ camera.image_from_cam
        grids = [in_cells(matrix, config) for matrix in (view, mirrored_projection(view, 1280))]
        boxes = camera.boxes_to_camera(frame.boxes.geometry)
        rows += [(box, label, *grids) for box, label in zip(boxes, frame.boxes.labels, strict=True)]
    boxes, labels, *grids = map(np.array, zip(*rows, strict=True))
    ahead = boxes[:, 2] > 0
    boxes, labels, grids = boxes[ahead], labels[ahead], [grid[ahead] for grid in grids]
    fitted = fitted_coder(config, boxes, labels, grids[0][:, 1, 1])
    for truth, grid in zip((boxes, mirrored_boxes(boxes)), grids, strict=True):
        others = torch.tensor(labels), torch.tensor(grid)
        cells, codes, expressible = fitted.encode(tensor(truth, "cpu"), *others)
        errors = (fitted.decode(cells, codes, *others).numpy() - truth)[expressible]
        assert abs(errors[:, :6]).max() < 1e-3 and abs(wrap_angle(errors[:, 6])).max() < 1e-4
    note = capsys.readouterr().err
    assert (
        f"{int((~expressible).sum())} of {len(boxes)} labels" in note
        and expressible.float().mean() > 0.95
    )


def test_the_worked_example_in_the_docs():
    page = TESTS.parent / "docs/smoke-code.md"
    results = doctest.testfile(str(page), module_relative=False, encoding="utf-8")
    assert results.failed == 0 and results.attempted > 15


def test_mirroring_keeps_the_whole_projection_and_the_front():
    matrix = np.array([[700.0, 0, 600, 45], [0, 700, 180, 0.2], [0, 0, 1, 0.003]])
    mirrored = mirrored_projection(matrix, 1242)
    assert_allclose(mirrored, [[700, 0, 641, -41.277], [0, 700, 180, 0.2], [0, 0, 1, 0.003]])
    u, v, depth = transform_points(mirrored, np.array([-2.0, 1, 10]))
    assert_allclose([u / depth, v / depth], [496.723283, 249.945016])
    box = tensor(mirrored_boxes(CAR[None].numpy()), "cpu")
    assert_close(box[0, [0, 6]], torch.tensor([-2, 2.84159265]))
    assert_close(
        alpha_of(coder().encode(box, torch.tensor([0]), GRID).codes), torch.tensor([2.94126131])
    )


def test_the_same_code_is_twice_as_far_with_twice_the_focal_length():
    scaled, label = coder(focal_length=180), torch.tensor(0)
    cells, codes, _ = scaled.encode(CAR, label, GRID)
    longer = GRID * torch.tensor([2.0, 2, 1, 1])
    assert_close(
        scaled.decode(cells, codes, label, longer)[2:6], CAR[2:6] * torch.tensor([2, 1, 1, 1])
    )
    assert_close(coder().decode(cells, codes, label, longer)[2], CAR[2])


def test_the_range_of_sizes_is_adjustable_and_the_order_is_width_first():
    lorry, label = CAR * torch.tensor([1, 1, 1, 2, 1, 1, 1]), torch.tensor(0)
    cells, codes, expressible = coder().encode(lorry, label, GRID)
    assert not expressible and codes[5] > 10 and abs(codes[3]) < 1
    assert coder().decode(cells, codes, label, GRID)[3] == pytest.approx(
        3.9 * np.exp(0.5), rel=1e-4
    )
    cells, codes, expressible = (wide := coder(size_range=2)).encode(lorry, label, GRID)
    assert expressible
    assert_close(wide.decode(cells, codes, label, GRID), lorry)


def test_a_heading_of_no_length_has_a_finite_box_and_gradient():
    codes = torch.zeros(8, requires_grad=True)
    box = coder().decode(torch.tensor([9, 9]), codes, torch.tensor(0), GRID)
    assert box.isfinite().all() and torch.autograd.grad(box.sum(), codes)[0].isfinite().all()


def test_priors_are_plain_or_log_means_or_given():
    boxes = np.array([[0, 0, 10, 2, 1, 1, 0], [0, 0, 80, 8, 1, 1, 0], [0, 0, 5, 1, 2, 1, 0.0]])
    data = boxes, np.array([0, 0, 1]), np.array([100.0, 200, 100])
    given = CodeConfig(sizes={"Car": (3, 2, 1)}, depths={"Car": (28, 16)})
    plain, log, own = (
        fitted_coder(replace(SMALL_SMOKE, code=c), *data)
        for c in (CodeConfig(), CodeConfig(means="log"), given)
    )
    assert [c.sizes[0, 0].item() for c in (plain, log, own)] == pytest.approx([5, 4, 3])
    assert [c.depths[0].tolist() for c in (plain, log, own)] == [[25, 15], [20, 15], [28, 16]]
    assert plain.depths[1].tolist() == [5, 1] and plain.sizes[2, 0] == pytest.approx(11 / 3)


def losses(boxes, labels, config=LossConfig(), frames=1):  # noqa: B008
    criterion, grid = Criterion((96, 320), config), GRID.expand(frames, 3, 4)
    targets = criterion.targets(
        coder(), boxes.expand(frames, -1, 7), labels.expand(frames, -1), grid
    )
    codes = torch.full((*targets.places.shape, 8), 0.2)
    inputs = (
        torch.zeros(frames, 1, 96, 320),
        codes,
        targets,
        grid,
        torch.ones(frames, dtype=torch.bool),
    )
    return targets, torch.stack(list(criterion(coder(), *inputs).values()))


def test_the_loss_does_not_depend_on_the_batch_size_and_each_term_has_a_weight():
    one, four = (losses(CAR[None], torch.tensor([0]), frames=n)[1] for n in (1, 4))
    assert_close(one, four)
    weighted = losses(CAR[None], torch.tensor([0]), LossConfig(3, 0, 0.5))[1]
    assert_close(weighted, one * torch.tensor([1, 3, 0, 0.5]))


def test_any_number_of_objects_and_corners_behind_the_camera():
    one, many = (losses(CAR.repeat(n, 1), torch.zeros(n, dtype=torch.int64))[1] for n in (1, 40))
    assert_close(many, one * torch.tensor([1, 40, 40, 40]))
    passing, behind = [1, 0.9, 1.8, 4, 1.5, 1.7, np.pi / 2], [-2, 0, -20, 4, 1.5, 1.7, 0]
    targets, values = losses(torch.tensor([passing, behind]), torch.tensor([0, 0]))
    assert targets.valid[0, :, 0].tolist() == [True, False] and values.isfinite().all()
    assert targets.radii[0, 0] == 9  # from u = 168 to the right edge, and the whole height


@pytest.mark.parametrize("neck", ["deformable", "plain", "light"])
def test_every_neck_trains_in_half_precision_with_or_without_labels(neck, rng):
    objective = MonoObjective(Smoke(replace(SMALL_SMOKE, neck=neck)), torch.bfloat16)
    batch = mono_batch(rng)
    for labels in batch[4], torch.full_like(batch[4], -1):
        sum(objective(MonoBatch(*batch)._replace(labels=labels)).values()).backward()
    assert all(p.grad.isfinite().all() for p in objective.model.parameters())


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((2, 5, 4, 7), torch.float32), ((1, 16, 1, 3), torch.float32), ((1, 8, 5, 4), torch.float16)],
)
def test_deformable_convolution_is_torchvisions(shape, dtype, device, rng):
    ops = pytest.importorskip("torchvision.ops")
    (frames, channels, *size), generate = shape, lambda *s: tensor(rng.normal(size=s), device)
    offsets = 1.5 * generate(frames, 18, *size)
    offsets[:, :4], offsets[:, 4] = 0, 1e6
    x, weight = generate(*shape).to(dtype).float(), generate(3, channels, 3, 3).to(dtype).float()
    inputs = [t.requires_grad_() for t in (x, offsets, generate(frames, 9, *size), weight)]
    ours = deform_conv(x.to(dtype), *inputs[1:]).float()
    theirs = ops.deform_conv2d(x, offsets, weight, padding=1, mask=inputs[2])
    upstream, limit = torch.randn_like(ours), 1e-4 if dtype == torch.float32 else 0.06
    assert_close(ours, theirs, rtol=0, atol=limit)
    assert_close(
        *(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs)), rtol=0, atol=limit
    )


def test_deformable_convolution_in_chunks_is_a_plain_one_at_rest(rng):
    x, weight = (
        torch.randn(shape, dtype=torch.float64, requires_grad=True)
        for shape in ((2, 64, 30, 41), (4, 64, 3, 3))
    )
    ours = deform_conv(x, torch.zeros(2, 18, 30, 41), torch.ones(2, 9, 30, 41), weight)
    plain = torch.nn.functional.conv2d(x, weight, padding=1)
    assert_close(*(torch.autograd.grad(y.square().sum(), [x, weight]) for y in (ours, plain)))


@pytest.mark.parametrize("backbone", ["resnet10t", "test_efficientnet", "test_convnext"])
@pytest.mark.parametrize("norm", ["batch", "group"])
def test_freezing_keeps_the_results_of_any_backbone(backbone, norm, rng):
    config = replace(SMALL_SMOKE, backbone=BackboneConfig(backbone), norm=norm, neck="plain")
    model, (images, _, grid, *_) = Smoke(config), mono_batch(rng)
    model(images / 99, grid)  # gives the norms statistics of their own
    scores = model.eval()(images / 99, grid).scores
    assert_close(frozen(model, torch.float32)(images / 99, grid).scores, scores)
    half = frozen(model, torch.bfloat16)(images / 99, grid, torch.bfloat16).scores
    assert_close(half, scores, rtol=0.1, atol=0)

"""What is timed. A contender takes a generator and a device, and returns the function to time."""

from functools import partial

import torch

import boxwright as bw
from benchmarks import cameras, files, growth, mono, peers, plain, voxels, workloads
from benchmarks.workloads import NETWORKS
from boxwright.detectors.centerpoint.batches import collate
from boxwright.detectors.centerpoint.objectives import PointObjective
from boxwright.engine.devices import pick_dtype
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.recipe import TrainConfig
from boxwright.engine.training.batches import flattened, padded_boxes
from boxwright.engine.training.step import TrainStep
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.decoder import Decoder
from boxwright.models.centerpoint.loss import Criterion
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.ops.portable import formulas

NUSCENES = NETWORKS["nuscenes"]
CODER = Coder(NUSCENES.map_grid, velocity=True)
SIZES = [len(group) for group in NUSCENES.groups]


def our_training(network, precision, rng, device):
    batch = [tensor.to(device) for tensor in flattened(collate(workloads.samples(rng, network, 4)))]
    model = CenterPoint(NETWORKS[network], batch[0].shape[2]).to(device)
    step = TrainStep(
        PointObjective(model, pick_dtype(precision, device), TrainConfig()), TrainConfig(), 10_000
    )
    return partial(step.replayed(device), *batch)


def our_inference(network, precision, rng, device):
    ((points, _),) = workloads.samples(rng, network, 1)
    fields, config = ("x", "y", "z", "intensity", "age")[: points.shape[1]], NETWORKS[network]
    detector = workloads.detector_of(CenterPoint(config, len(fields)), device, precision, fields)
    return partial(detector.detect, torch.tensor(points, device=device))


def _plain_model(network, precision, rng, device, frames):
    clouds, labelled = zip(*workloads.samples(rng, network, frames), strict=True)
    clouds = [torch.tensor(cloud, device=device) for cloud in clouds]
    model = plain.PlainCenterPoint(NETWORKS[network], clouds[0].shape[1]).to(device)
    torch.backends.cudnn.benchmark, half = True, pick_dtype(precision, device) == torch.bfloat16
    if precision == "auto":
        model.to(memory_format=torch.channels_last)
    return (
        model,
        partial(torch.autocast(device.type, torch.bfloat16, half)(model), clouds),
        labelled,
    )


def plain_training(network, precision, rng, device):
    model, forward, labelled = _plain_model(network, precision, rng, device, 4)
    optimiser = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)

    def step():
        optimiser.zero_grad()
        plain.loss(forward(), labelled, NETWORKS[network]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()

    return step


def plain_inference(network, precision, rng, device):
    """The network alone, with no decoding."""
    model, forward, _ = _plain_model(network, precision, rng, device, 1)
    model.eval()
    return torch.inference_mode()(lambda: forward())


def _codes_at(maps, cells):
    return maps.flatten(3).gather(3, cells[:, :, None].expand(-1, -1, 10, -1)).mT


def _by_group(logits, maps):
    return list(zip(logits.split(SIZES, 1), maps.unbind(1), strict=True))


def head_loss(ours, rng, device):
    logits, maps = (t.to(device).requires_grad_() for t in workloads.maps(rng, 4, dense=True))
    labelled = [workloads.boxes(rng) for _ in range(4)]
    criterion = Criterion(SIZES, CODER, NUSCENES.loss).to(device)

    def step(boxes, labels):
        targets = criterion.targets(boxes, labels)
        codes = _codes_at(maps, targets.cells.mT.expand(-1, 6, -1))
        total = sum(criterion(logits, codes, targets).values()).sum()
        return torch.autograd.grad(total, [logits, maps])

    def plain_step():
        torch.autograd.grad(plain.loss(_by_group(logits, maps), labelled, NUSCENES), [logits, maps])

    padded = map(torch.from_numpy, padded_boxes(labelled))
    return partial(Replayed(step, device), *(t.to(device) for t in padded)) if ours else plain_step


def head_decoding(dense, ours, rng, device):
    logits, maps = (tensor.to(device) for tensor in workloads.maps(rng, 1, dense))
    if not ours:
        nms = peers.opencv_nms if device.type == "cpu" else peers.torchvision_nms
        return partial(plain.decode, _by_group(logits, maps), NUSCENES, nms)
    decoder = Decoder(SIZES, CODER, NUSCENES.decode).to(device)
    return partial(Replayed(lambda heat: decoder(heat, partial(_codes_at, maps)), device), logits)


def pairwise_iou(function, count, rng, device):
    boxes = torch.tensor(workloads.clustered(rng, count), device=device).float()
    return partial(function, boxes, boxes)


def nms(function, count, rng, device):
    boxes = torch.tensor(workloads.clustered(rng, count), device=device).float()
    return partial(function, boxes, torch.tensor(rng.random(count), device=device).float(), 0.2)


def aligned_iou(function, rng, device):
    geometry = workloads.clustered(rng, 4096)
    pair = geometry, workloads.jittered(rng, geometry)
    a, b = (torch.tensor(boxes, device=device).float().requires_grad_() for boxes in pair)
    return lambda: torch.autograd.grad(function(a, b).sum(), [a, b])


def autograd_iou(a, b):
    """Boxwright's own formula as plain tensor code."""
    return formulas.iou(*(formulas.make_box(*t.T[:3], t.T[3:6], t.T[6]) for t in (a, b)))


def _networks(network, ours, baseline):
    return {
        "Boxwright": partial(ours, network, "auto"),
        "Boxwright, float32": partial(ours, network, "float32"),
        "plain PyTorch": partial(baseline, network, "float32"),
        "plain PyTorch, tuned": partial(baseline, network, "auto"),
    }


def _against(name, case):
    return {"Boxwright": partial(case, True), name: partial(case, False)}


CASES = {
    "train-small": _networks("small", our_training, plain_training),
    "detect-small": _networks("small", our_inference, plain_inference),
    "detect-kitti": _networks("kitti", our_inference, plain_inference),
    "train-nuscenes": _networks("nuscenes", our_training, plain_training),
    "detect-nuscenes": _networks("nuscenes", our_inference, plain_inference),
    "voxel-train": _against("spconv", partial(voxels.backbone, True)),
    "voxel-detect": _against("spconv", partial(voxels.backbone, False)),
    "detect-nuscenes-voxel": {"Boxwright": voxels.detecting},
    "voxelise": _against("spconv", voxels.voxelising),
    "targets-and-loss": _against("plain PyTorch", head_loss),
    "decode-dense": _against("plain PyTorch, peer NMS", partial(head_decoding, True)),
    "decode-sparse": _against("plain PyTorch, peer NMS", partial(head_decoding, False)),
    **{
        f"iou-{count}": {
            "Boxwright": partial(pairwise_iou, bw.ops.iou_bev, count),
            "torchvision": partial(pairwise_iou, peers.torchvision_iou, count),
        }
        for count in (32, 4096)
    },
    **{
        f"nms-{count}": {
            "Boxwright": partial(nms, bw.ops.nms_rotated, count),
            "OpenCV": partial(nms, peers.opencv_nms, count),
            "torchvision and a sweep": partial(nms, peers.torchvision_nms, count),
        }
        for count in (1000, 4096)
    },
    "iou-gradient": {
        "Boxwright": partial(aligned_iou, partial(bw.ops.iou_3d, aligned=True)),
        "autograd": partial(aligned_iou, autograd_iou),
    },
    "train-sparsedrive": {
        "Boxwright": partial(cameras.training, "auto"),
        "Boxwright, one pass": partial(cameras.training, "auto", passes=False),
        "Boxwright, float32": partial(cameras.training, "float32"),
    },
    "stream-sparsedrive": {
        "Boxwright": partial(cameras.streaming, "auto"),
        "Boxwright, float32": partial(cameras.streaming, "float32"),
    },
    "train-smoke": _networks("smoke", mono.our_training, mono.plain_training),
    "detect-smoke": _networks("smoke", mono.our_inference, mono.plain_inference),
    "smoke-loss": {"Boxwright": mono.loss},
    "smoke-decode": {"Boxwright": mono.decoding},
    "match-and-loss": _against("plain PyTorch and SciPy", cameras.set_loss),
    "aggregate": _against("grid_sample", partial(cameras.aggregation, False)),
    "aggregate-gradient": _against("grid_sample", partial(cameras.aggregation, True)),
    "assign": _against("SciPy", cameras.assignment),
    "kitti-eval": _against("C++ evaluator", files.kitti_eval),
    **{
        f"nuscenes-{task}-{size}": _against("devkit", partial(files.nuscenes_eval, task, scenes))
        for size, scenes in {"mini": 2, "tenth": 14, "val": 150}.items()
        for task in ("detection", "tracking")
    },
    "nuscenes-open": {
        "Boxwright": partial(files.opening, True, True),
        "Boxwright, first time": partial(files.opening, False, True),
        "devkit": partial(files.opening, False, False),
    },
    "nuscenes-loader": {
        "Boxwright": partial(files.loading, []),
        "Boxwright, varying objects too": partial(files.loading, [files.EVERY_AUGMENTATION]),
    },
    **{f"track-{count}": {"Boxwright": partial(files.tracking, count)} for count in (173, 500)},
    **growth.CASES,
}

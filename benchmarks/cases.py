"""What is timed. A contender takes a generator and a device, and returns the function to time."""

from functools import partial

import torch

import boxwright as bw
from benchmarks import cameras, files, growth, mono, peers, pillars, plain, voxels, workloads
from benchmarks.runtimes import LAYERS, ONNX, OURS
from benchmarks.workloads import NETWORKS
from boxwright.engine.graphs.replay import Replayed
from boxwright.engine.training.batches import padded_boxes
from boxwright.models.centerpoint.coder import Coder
from boxwright.models.centerpoint.decoder import Decoder
from boxwright.models.centerpoint.loss import Criterion
from boxwright.ops.portable import formulas

NUSCENES = NETWORKS["nuscenes"]
CODER = Coder(NUSCENES.map_grid, velocity=True)
SIZES = [len(group) for group in NUSCENES.groups]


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


def _training(network):
    return {
        OURS: partial(pillars.our_training, network),
        LAYERS: partial(pillars.our_training, network, own_layers=False),
        "tuned PyTorch": partial(pillars.plain_training, False, network),
        "torch.compile": partial(pillars.plain_training, True, network),
    }


def _runtimes(case, *arguments):
    return {runtime: partial(case, runtime, *arguments) for runtime in (OURS, LAYERS, ONNX)}


def _detecting(network, scans):
    return _runtimes(pillars.our_inference, network, scans) | {
        "tuned PyTorch": partial(pillars.plain_inference, False, network, scans),
        "torch.compile": partial(pillars.plain_inference, True, network, scans),
    }


def _against(name, case):
    return {"Boxwright": partial(case, True), name: partial(case, False)}


# These contenders take a `precision` too.
NETWORK_CASES = {
    "detect-small": _detecting("centerpoint-kitti-small", workloads.kitti_scans),
    "detect-kitti": _detecting("centerpoint-kitti", workloads.kitti_scans),
    "detect-full": _runtimes(pillars.our_inference, "centerpoint-kitti", workloads.full_scan),
    "detect-nuscenes": _detecting("nuscenes", lambda rng: [workloads.cloud(rng)]),
    "detect-lyft": _detecting("centerpoint-nuscenes", workloads.lyft_scans),
    "detect-smoke": _runtimes(mono.our_inference) | {"tuned PyTorch": mono.plain_inference},
    "stream-sparsedrive": _runtimes(cameras.streaming),
    "train-small": _training("small"),
    "train-nuscenes": _training("nuscenes"),
    "train-smoke": {
        OURS: mono.our_training,
        LAYERS: partial(mono.our_training, own_layers=False),
        "tuned PyTorch": mono.plain_training,
    },
    "train-sparsedrive": {
        OURS: cameras.training,
        LAYERS: partial(cameras.training, own_layers=False),
        "Boxwright, one pass": partial(cameras.training, passes=False),
    },
}

CASES = {
    **NETWORK_CASES,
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

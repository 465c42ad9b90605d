"""What the cases should reach on one H100, with their inputs already there."""

from typing import NamedTuple


class Target(NamedTuple):
    ms: float
    peer_ms: float  # the fastest other toolkit, measured on an H100; docs/gpu.md names each
    gib: float | None = None  # that toolkit's peak memory, which is not to be exceeded


# The most important first.
TARGETS = {
    "train-nuscenes": Target(15, 94.3, 2.6),
    "detect-nuscenes": Target(2, 19.6),
    "targets-and-loss": Target(0.8, 56.1),
    "decode-dense": Target(0.3, 9.1),
    "decode-sparse": Target(0.3, 9.1),
    "voxel-train": Target(23, 46.2),
    "voxel-detect": Target(4, 14.1),
    "voxelise": Target(0.3, 0.68),
    "train-sparsedrive": Target(130, 418, 9.7),
    "stream-sparsedrive": Target(6, 43.3),
    "match-and-loss": Target(2, 78.7),
    "aggregate": Target(0.4, 4.36),
    "aggregate-gradient": Target(2.5, 16.1),
    "assign": Target(0.11, 0.44),
    "train-smoke": Target(54, 162, 6.6),
    "detect-smoke": Target(3.5, 14.5),
    "smoke-loss": Target(0.5, 9.4),
    "smoke-decode": Target(0.2, 2.8),
    "iou-4096": Target(0.35, 1.76),
    "nms-1000": Target(0.15, 0.5),
    "nms-4096": Target(0.5, 2.95),
    "iou-gradient": Target(0.3, 6.0),
}

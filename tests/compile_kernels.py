"""Compile every kernel that the product launches, with the arguments that it really gets.

Run as a program, since Triton cannot compile in a process that has its interpreter switched on.
Its argument is an NVIDIA compute capability, such as 90, or an AMD architecture, such as gfx942.
Prints the name of each kernel compiled.
"""

import sys
from functools import partial

import numpy as np
import torch
import triton
from msgspec.structs import replace
from support import SMALL_NETWORK, SMALL_VOXELS, random_batch
from triton.backends.compiler import GPUTarget

from boxwright import ops
from boxwright.detectors.recipes import load_recipe
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.image.backbone import GroupNorm
from boxwright.models.layers import frozen
from boxwright.models.lidar.encoder import Capacity
from boxwright.models.sparsedrive.layers import Mlp
from boxwright.ops.corners import corner_errors
from boxwright.ops.deformable import deform_conv
from boxwright.ops.nms import suppress

NAME = sys.argv[1]
if NAME.startswith("gfx"):
    torch.version.hip = "7.0"
    TARGET = GPUTarget("hip", NAME, 64 if NAME.startswith("gfx9") else 32)
else:
    TARGET = GPUTarget("cuda", int(NAME), 32)
# sm_90 gets every type and size, within the shared memory of the smallest card since Ampere.
# The others get what differs between targets, chiefly matrix products at their largest.
THOROUGH, BEFORE_AMPERE = NAME == "90", TARGET.backend == "cuda" and TARGET.arch < 80
SHARED = 1024 * (64 if BEFORE_AMPERE or TARGET.backend == "hip" else 99)
USUAL = torch.float32 if BEFORE_AMPERE else torch.bfloat16


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return TARGET


def compile_only(self, *arguments, warmup, **options):
    compiled, name = launch(self, *arguments, warmup=True, **options), self.fn.__name__
    assert compiled.kernel and compiled.metadata.shared <= SHARED, (name, compiled.metadata.shared)
    assert compiled.metadata.num_warps * TARGET.warp_size <= 1024, name
    print(name)


def some(*cases):
    return cases if THOROUGH else cases[:1]


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, device="meta", dtype=dtype, requires_grad=dtype.is_floating_point)


triton.runtime.driver.set_active(AbsentGpu())
launch, triton.JITFunction.run = triton.JITFunction.run, compile_only

batch = [tensor.to("meta") for tensor in random_batch(np.random.default_rng(0))]
capacity, published = Capacity([4096] * 5), load_recipe("centerpoint-nuscenes-voxel").model
narrow = replace(SMALL_VOXELS, voxels=replace(SMALL_VOXELS.voxels, channels=(16,) * 5))
for config, dtype in (
    *some((SMALL_NETWORK, USUAL), (SMALL_NETWORK, torch.float32)),
    (published if THOROUGH else narrow, USUAL),
):
    model = CenterPoint(config, 5)
    frozen(model, dtype).to("meta")(batch[0], dtype, capacity)
    sum(model.to("meta").losses(*batch, dtype, capacity).values()).backward()
links = ops.submanifold(ops.Sites.holding(batch[2].ravel(), (1, 4, 4, 4), 16)[0])
for dtype in torch.float32, torch.float16:
    x, weight = empty(16, 200, dtype=dtype), empty(27, 200, 200, dtype=dtype)
    ops.sparse_conv(x, weight, links).sum().backward()
for dtype in some(torch.float32, torch.float64):
    boxes = empty(5000, 7, dtype=dtype)
    for iou in some(ops.iou_bev, ops.iou_3d):
        iou(boxes, boxes)
        iou(boxes, boxes, aligned=True).sum().backward()
    ops.points_in_boxes(boxes, boxes)
    for circle in some(False, True):
        suppress(boxes[None], boxes[None, :, 0] > 0, boxes[0, :1], 1, circle)
    for queries in 900, 20 if THOROUGH else 8192:
        ops.assign(empty(48, queries, 35, dtype=dtype))
    cells, valid = empty(2, 4, 5, 2, dtype=torch.int64), empty(2, 4, 5, dtype=torch.bool)
    labels = empty(2, 4, 5), empty(2, 4, 7), empty(2, 3, 4)
    corner_errors(empty(2, 4, 5, 8, dtype=dtype), cells, valid, *labels, 1.0)
for dtype, channels, groups, levels in some(
    (USUAL, 256, 8, 4),
    (torch.float32, 256, 8, 4),
    (torch.float16, 18, 3, 3),
    (torch.float64, 1, 1, 1),
):
    typed = partial(empty, dtype=dtype)
    maps = [typed(2, 6, channels, 64 >> k, 176 >> k) for k in range(levels)]
    ops.aggregate(maps, typed(2, 9, 13, 6, 2), typed(2, 9, 13, 6, levels, groups)).sum().backward()
    x, weight = typed(2, channels, 9, 7), typed(4, channels, 3, 3)
    deform_conv(x, typed(2, 18, 9, 7), typed(2, 9, 9, 7), weight).sum().backward()
    GroupNorm(channels).to("meta")(x).sum().backward()
    with torch.no_grad():
        Mlp(3, channels, 2, 2).to("meta")(empty(900, 3), dtype)

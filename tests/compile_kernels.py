"""Compile for sm_90 every kernel that the product launches, with the arguments that it really gets.

Run as a program, since Triton cannot compile in a process that has its interpreter switched on.
Prints the name of each kernel compiled.
"""

from functools import partial

import numpy as np
import torch
import triton
from support import SMALL_NETWORK, random_batch
from triton.backends.compiler import GPUTarget

from boxwright import ops
from boxwright.engine.recipe import load_recipe
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.layers import frozen
from boxwright.ops.deformable import deform_conv
from boxwright.ops.nms import suppress


class AbsentH100:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def compile_only(self, *arguments, warmup, **options):
    compiled = launch(self, *arguments, warmup=True, **options)
    assert compiled.asm["cubin"] and compiled.metadata.shared <= 99 * 1024  # as small GPUs have
    print(self.fn.__name__)


triton.runtime.driver.set_active(AbsentH100())
launch, triton.JITFunction.run = triton.JITFunction.run, compile_only

batch = [tensor.to("meta") for tensor in random_batch(np.random.default_rng(0))]
for config, dtype in (
    (SMALL_NETWORK, torch.float32),
    (SMALL_NETWORK, torch.bfloat16),
    (load_recipe("centerpoint-nuscenes-voxel").model, torch.bfloat16),
):
    model = CenterPoint(config, 5)
    frozen(model, dtype).to("meta")(batch[0], dtype, 4096)
    sum(model.to("meta").losses(*batch, dtype, 4096).values()).backward()
links = ops.submanifold(ops.Sites.holding(batch[2].ravel(), (1, 4, 4, 4), 16)[0])
for dtype in torch.float32, torch.float16:
    x, weight = (
        torch.empty(shape, device="meta", dtype=dtype, requires_grad=True)
        for shape in ((16, 200), (27, 200, 200))
    )
    ops.sparse_conv(x, weight, links).sum().backward()
for dtype in torch.float32, torch.float64:
    boxes = torch.empty(5000, 7, device="meta", dtype=dtype, requires_grad=True)
    for iou in ops.iou_bev, ops.iou_3d:
        iou(boxes, boxes)
        iou(boxes, boxes, aligned=True).sum().backward()
    ops.points_in_boxes(boxes, boxes)
    for circle in False, True:
        suppress(boxes[None], boxes[None, :, 0] > 0, boxes[0, :1], 1, circle)
    for queries in 20, 900:
        ops.assign(torch.empty(48, queries, 35, device="meta", dtype=dtype))
for dtype, channels, groups, levels in (
    (torch.float32, 256, 8, 4),
    (torch.bfloat16, 256, 8, 4),
    (torch.float16, 18, 3, 3),
    (torch.float64, 1, 1, 1),
):
    empty = partial(torch.empty, device="meta", dtype=dtype, requires_grad=True)
    maps = [empty(2, 6, channels, 64 >> k, 176 >> k) for k in range(levels)]
    ops.aggregate(maps, empty(2, 9, 13, 6, 2), empty(2, 9, 13, 6, levels, groups)).sum().backward()
    x, weight = empty(2, channels, 9, 7), empty(4, channels, 3, 3)
    deform_conv(x, empty(2, 18, 9, 7), empty(2, 9, 9, 7), weight).sum().backward()

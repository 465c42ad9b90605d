"""Weighted samples of image pyramids."""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops import formulas
from boxwright.ops.cpu.compiling import vector_kernel
from boxwright.ops.cpu.threads import in_threads, next_turn, thread_count

Shapes = tuple[tuple[int, int], ...]


def aggregate(values: Array, shapes: Shapes, uv: Array, weights: Array, out: Array) -> None:
    out[:] = 0
    in_threads(_aggregate, thread_count(out.size >> 13), values, shapes, uv, weights, out)


@vector_kernel
def _aggregate(
    thread: int, turns: Array, values: Array, shapes: Shapes, uv: Array, weights: Array, out: Array
) -> None:
    frames, queries, points, cameras, _, groups = weights.shape
    width = np.uint64(values.shape[3] // groups)
    while True:
        b, q = divmod(next_turn(turns), queries)
        if b >= frames or not queries:
            return
        for p, camera in np.ndindex(points, cameras):
            u, v, first = uv[b, q, p, camera, 0], uv[b, q, p, camera, 1], 0
            if not formulas.in_image(u, v):
                continue
            for level, (rows, columns) in enumerate(shapes):
                for corner in range(4):
                    row, column, on_map, share, _, _ = formulas.image_tap(
                        u, v, rows, columns, corner
                    )
                    cell = np.uint64(first + row * columns + column)
                    for group in range(groups * on_map):
                        weight = values.dtype.type(share * weights[b, q, p, camera, level, group])
                        for k in range(np.uint64(group) * width, np.uint64(group + 1) * width):
                            out[b, q, k] += weight * values[b, camera, cell, k]
                first += rows * columns


@vector_kernel
def aggregate_gradient(
    values: Array,
    shapes: Shapes,
    uv: Array,
    weights: Array,
    upstream: Array,
    by_values: Array,
    by_uv: Array,
    by_weights: Array,
) -> None:
    groups = weights.shape[5]
    width = np.uint64(values.shape[3] // groups)
    for b, q, p, camera in np.ndindex(uv.shape[:4]):
        u, v, first = uv[b, q, p, camera, 0], uv[b, q, p, camera, 1], 0
        if not formulas.in_image(u, v):
            continue
        for level, (rows, columns) in enumerate(shapes):
            for corner in range(4):
                row, column, on_map, share, by_u, by_v = formulas.image_tap(
                    u, v, rows, columns, corner
                )
                cell, pull = np.uint64(first + row * columns + column), 0.0
                for group in range(groups * on_map):
                    weight, dot = weights[b, q, p, camera, level, group], values.dtype.type(0)
                    scaled = values.dtype.type(share * weight)
                    for k in range(np.uint64(group) * width, np.uint64(group + 1) * width):
                        dot += upstream[b, q, k] * values[b, camera, cell, k]
                        by_values[b, camera, cell, k] += scaled * upstream[b, q, k]
                    by_weights[b, q, p, camera, level, group] += share * dot
                    pull += weight * dot
                by_uv[b, q, p, camera, 0] += pull * by_u
                by_uv[b, q, p, camera, 1] += pull * by_v
            first += rows * columns

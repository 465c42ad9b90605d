"""Estimate an H100's times and memory with no GPU. Exits with 1 if one is past its target."""

import argparse
import sys

import numpy as np
import torch

import boxwright as bw
from benchmarks import footprints, voxels, workloads
from benchmarks.cases import CASES
from benchmarks.targets import TARGETS
from benchmarks.tracing import GPU, Trace
from boxwright.detectors.centerpoint.batches import capacity_inputs
from boxwright.detectors.recipes import built_in_recipes
from boxwright.models.lidar.voxels import WINDOWS, VoxelBackbone

GIB = 2**30
MOST_GROWTH = 1.25  # peak memory over growing shapes, as a multiple of one step's

_UNTARGETED = {"train-sparsedrive": "Boxwright, one pass", "detect-nuscenes-voxel": "Boxwright"}


def step_trace(case, contender="Boxwright"):
    """Of the third call, which is the first that only replays."""
    filled = _filled_shares() if case == "voxel-train" else {}
    with Trace(filled).installed() as trace:
        function = CASES[case][contender](np.random.default_rng(0), GPU)
        if case == "detect-nuscenes-voxel":  # a trace has no voxels to count
            detector, cloud = function.func.__self__, footprints.scan_for("nuscenes")
            rows = [
                int(1.25 * count) for count in VoxelBackbone.rows_needed(cloud, detector.config)
            ]
            detector._capacity = rows
        for _ in range(3):
            trace.restart()
            function()
    return trace


def _filled_shares():
    """Of each level's submanifold table, which is fuller than the strided one that leads to it."""
    sites, shares = voxels.voxelized(voxels.first_voxels(np.random.default_rng(0), 4))[0], {}
    for window in WINDOWS:
        (rows,) = map(len, capacity_inputs([len(sites.keys)]))
        shares[rows] = int((bw.ops.submanifold(sites).sources >= 0).sum()) / (27 * rows)
        sites, _ = bw.ops.strided(sites, window, linked=False)
    return shares


def steps(cases):
    """Prints a row for each case, and yields what is past its target."""
    print("| Case | Launches | Waits | GB moved | ms | Target | Peer | GiB | Peer's GiB |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    rows = [(case, "Boxwright", TARGETS[case]) for case in cases if case in TARGETS]
    rows += [(case, _UNTARGETED[case], None) for case in cases if case in _UNTARGETED]
    for case, contender, target in rows:
        trace = step_trace(case, contender)
        launches, moved = np.sum([(cost.launches, cost.bytes) for cost in trace.launches], 0)
        ms, gib = 1000 * trace.seconds, trace.most_live / GIB
        wanted, peer, most = (f"{value:g}" if value else "" for value in target or (0, 0, 0))
        counts = f"{launches:,.0f} | {trace.waits} | {moved / 1e9:.2f} | {ms:.3g}"
        name = f"`{case}`{contender.removeprefix('Boxwright')}"
        print(f"| {name} | {counts} | {wanted} | {peer} | {gib:.2f} | {most} |", flush=True)
        if target and (ms > target.ms or gib > (target.gib or np.inf)):
            yield case


def memory(names):
    """The same for each recipe's training, in GiB."""
    print("| Recipe | One step | As shapes grow | Ratio | In float32 | Card |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in names:
        recipe, scan = footprints.recipe_for(name), footprints.scan_for(name)
        step = footprints.peak(recipe, torch.bfloat16, scan, [1], steps=1) / GIB
        half = footprints.peak(recipe, torch.bfloat16, scan, footprints.GROWTH) / GIB
        full = footprints.peak(recipe, torch.float32, scan, [1]) / GIB
        card = footprints.card_for(name)
        figures = f"{step:.2f} | {half:.2f} | {half / step:.2f} | {full:.2f}"
        print(f"| `{name}` | {figures} | {card} |", flush=True)
        if half > MOST_GROWTH * step or max(half, full) > footprints.usable_gib(card):
            yield name


def main():
    known = list(dict.fromkeys([*TARGETS, *_UNTARGETED, *built_in_recipes()]))
    parser = argparse.ArgumentParser(prog="python -m benchmarks.estimates", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(known)}")
    names = parser.parse_args().names or known
    if unknown := set(names) - set(known):
        parser.error(f"no case or recipe named {unknown.pop()}")
    recipes, missed = [name for name in names if name in built_in_recipes()], []
    try:
        if len(recipes) < len(names):
            missed += steps(names)
            print()
        if recipes:
            missed += memory(recipes)
    except workloads.Unavailable as error:
        sys.exit(f"error: {error}")
    sys.exit(f"Past their targets: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()

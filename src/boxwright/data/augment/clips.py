"""The order in which a model with a memory meets its training frames."""

import heapq
from itertools import count

import numpy as np

from boxwright.geometry import Array
from boxwright.settings import Settings, Share, Size


class ClipsConfig(Settings, frozen=True):
    per_scene: Size = 2
    skip: Share = 0.0
    reverse: Share = 0.0


def schedule(scenes: Array, slots: int, steps: int, config: ClipsConfig, seed: int) -> Array:
    """(steps, slots, 2): the frame that each slot of a batch holds, and the number of its clip.

    `scenes` has each frame's scene. A slot plays one clip to its end and then takes the next of a
    stream in which every clip comes once before any comes again.
    """
    wholes = np.split(np.arange(len(scenes)), np.flatnonzero(scenes[1:] != scenes[:-1]) + 1)
    clips = [
        c for whole in wholes for c in np.array_split(whole, min(config.per_scene, len(whole)))
    ]
    rng = np.random.default_rng([seed, 4])
    plan = np.empty((steps, slots, 2), np.int32)
    stream = (clips[k] for _ in count() for k in rng.permutation(len(clips)))
    free = [(0, slot) for slot in range(slots)]
    for number, clip in enumerate(stream):
        start, slot = free[0]
        if start >= steps:
            break
        clip = clip[::-1] if rng.random() < config.reverse else clip
        places = np.cumsum(1 + (rng.random(len(clip)) < config.skip)) - 1
        frames = clip[np.unique(places.clip(max=len(clip) - 1))][: steps - start]
        plan[start : start + len(frames), slot] = np.column_stack([frames, [number] * len(frames)])
        heapq.heapreplace(free, (start + len(frames), slot))
    return plan

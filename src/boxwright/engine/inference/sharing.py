"""Running a detector over a dataset in several processes."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from boxwright.data import Dataset
from boxwright.engine.distributed.world import World
from boxwright.engine.inference.detector import Detector
from boxwright.geometry import Boxes


def detect_shared(
    detector: Detector, dataset: Dataset, world: World, tracks: bool = False
) -> Iterable[Boxes]:
    """Each frame's boxes once, in order, in the first process. The others get none.

    A scene stays with one process, so that memory and tracks run on as they would alone.
    """
    if world.size == 1:
        return detector.detect_all(dataset, tracks)
    scenes = dataset.scenes
    starts = np.flatnonzero(np.append(True, scenes[1:] != scenes[:-1]))
    lengths = np.diff(starts, append=len(scenes))
    owners = np.repeat((2 * starts + lengths) * world.size // (2 * len(scenes)), lengths)
    own = dataset.subset(np.flatnonzero(owners == world.rank))
    found = list(detector.detect_all(own, tracks)) if len(own) else []
    if tracks:
        found = [
            replace(boxes, track_ids=np.asarray(boxes.track_ids) * world.size + world.rank)
            for boxes in found
        ]
    return shared(found, world)


def shared[T](own: Iterable[T], world: World) -> Iterable[T]:
    """All processes' results in their order, in the first one."""
    return own if world.size == 1 else chain.from_iterable(world.gather(list(own)))

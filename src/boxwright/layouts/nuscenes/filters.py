"""Which labels and predictions nuScenes' metrics count."""

import numpy as np

from boxwright.data.listing import Listing
from boxwright.geometry import Array, rotation_matrices
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.official import BICYCLE_RACK

# Metres from the vehicle. Any other class counts to 50 m.
_RANGES = {"pedestrian": 40, "motorcycle": 40, "bicycle": 40, "traffic_cone": 30, "barrier": 30}


def class_ranges(classes: tuple[str, ...]) -> dict[str, int]:
    return {name: _RANGES.get(name, 50) for name in classes}


def counted(dataset: NuScenesDataset, found: Listing) -> tuple[Listing, Listing]:
    """The labels of the predictions' classes, and the predictions, less those that do not count.

    Those are out of range, have no points, or are cycles whose centre is in a bicycle rack.
    """
    everything, rotations = dataset.listing()
    classes = found.boxes.classes
    own = np.array(everything.boxes.classes, object)[everything.boxes.labels]
    racks = everything.where(own == BICYCLE_RACK)
    turns = rotations[own == BICYCLE_RACK]
    labels = everything.where(np.isin(everything.boxes.classes, classes)[everything.boxes.labels])
    labels = Listing(labels.frames, labels.boxes.relabelled(classes))
    ranges = np.array(list(class_ranges(classes).values()))
    ego = dataset.ego_positions

    def filtered(listing: Listing) -> Listing:
        frames, boxes = listing
        x, y = (boxes.geometry[:, k] - ego[frames, k] for k in range(2))
        kept = (np.sqrt(x * x + y * y) < ranges[boxes.labels]) & ~boxes.unseen
        cycles = np.flatnonzero(kept & np.isin(classes, ("bicycle", "motorcycle"))[boxes.labels])
        kept[cycles] = ~_in_racks(frames[cycles], boxes.geometry[cycles, :3], racks, turns)
        return listing.where(kept)

    return filtered(labels), filtered(found)


def _in_racks(frames: Array, centres: Array, racks: Listing, turns: Array) -> Array:
    order = np.argsort(frames, kind="stable")
    inside = np.zeros(len(frames), bool)
    spans = np.searchsorted(frames[order], [racks.frames, racks.frames + 1]).T
    for (start, stop), rack, turn in zip(
        spans, racks.boxes.geometry, rotation_matrices(turns), strict=True
    ):
        rows = order[start:stop]
        inside[rows] |= (abs((centres[rows] - rack[:3]) @ turn) <= rack[3:6] / 2).all(axis=1)
    return inside

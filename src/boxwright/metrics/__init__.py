"""Scores, without PyTorch. The dataset's layout chooses the metric."""

from collections.abc import Iterable

from boxwright.data import Dataset
from boxwright.geometry import Boxes
from boxwright.layouts.results import Results, Scores, gathered, read_results

__all__ = ["Results", "Scores", "gathered", "read_results", "score"]


def score(dataset: Dataset, found: Iterable[Boxes]) -> Scores:
    """Score each frame's boxes, in its LiDAR's coordinates. With `track_ids`, as tracks."""
    scores = gathered(dataset, found).scores()
    return scores[-1 if dataset.layout == "folder" else 0]

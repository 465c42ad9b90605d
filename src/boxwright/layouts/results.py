"""A dataset's predictions: their files and their scores. The default is plain rows and plain AP."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from boxwright.console import progress
from boxwright.data import Dataset
from boxwright.data.io.rows import UNTRACKED, read_boxes, result_rows
from boxwright.data.listing import UNMATCHED, Listing, Renaming, class_names
from boxwright.errors import InputError, require
from boxwright.files import files_in, spelt
from boxwright.geometry import Boxes
from boxwright.geometry.boxes import class_key
from boxwright.metrics import plain
from boxwright.metrics.matching import Comparison
from boxwright.metrics.scores import Scores
from boxwright.omissions import Ledger, Reason, record
from boxwright.tracking import Tracker

_SAMPLED_FRAMES = 2000  # of other splits, for their classes

_NO_IDS = Reason(
    "no-track-ids",
    "files lack the track ids that the others have, so tracking is not scored",
    "Give every file a track_id column.",
)


class Results(ABC):
    dataset: Dataset

    @abstractmethod
    def boxes(self, index: int) -> Boxes:
        """One frame's predictions, in its LiDAR's coordinates."""

    @abstractmethod
    def scores(self, loose: bool = False) -> list[Scores]:
        """By the layout's own metric. `loose` lowers its overlaps, if it `has_loose_scores`."""

    @property
    @abstractmethod
    def comparison(self) -> Comparison: ...

    def aliased(self, aliases: Mapping[str, str]) -> "Results":
        """With the labels under the names that were trained, unless a benchmark has its own."""
        return self


@dataclass
class PlainResults(Results):
    dataset: Dataset
    found: Sequence[Boxes]
    renaming: Renaming = field(default_factory=Renaming)  # for labels and results alike

    def __post_init__(self) -> None:
        self.found = _renamed(self.found, self.renaming)

    def aliased(self, aliases: Mapping[str, str]) -> Results:
        return PlainResults(self.dataset, self.found, Renaming(aliases))

    def labels(self, index: int) -> Boxes:
        return _renamed([self.dataset.boxes(index)], self.renaming)[0]

    def boxes(self, index: int) -> Boxes:
        return self.found[index]

    def scores(self, loose: bool = False) -> list[Scores]:
        scores: list[Scores] = [plain.evaluate(self.comparison)]
        if all(side.boxes.track_ids is not None for side in self.comparison[:2]):
            names = [self.dataset.moment(index).scene or "" for index in range(len(self.dataset))]
            scenes = np.unique(names, return_inverse=True)[1]
            scores.append(plain.evaluate_tracks(self.comparison, scenes))
        return scores

    @cached_property
    def comparison(self) -> Comparison:
        labels = list(map(self.labels, range(len(self.dataset))))
        scored = class_names(labels)
        known = {class_key(name) for name in scored}
        classes = scored + tuple(n for n in class_names(self.found) if class_key(n) not in known)
        sides = _listed(labels, classes, "the labels"), _listed(self.found, classes, "the results")
        comparison = Comparison(*sides, scored)
        count_unmatched(comparison, self.dataset, self._every_class)
        return comparison

    def _every_class(self) -> Sequence[str]:
        whole = self.dataset.with_split("all").sample(_SAMPLED_FRAMES)
        with Ledger():
            labelled = filter(whole.has_labels, range(len(whole)))
            return class_names(_renamed(map(whole.boxes, labelled), self.renaming))


def count_unmatched(
    comparison: Comparison, dataset: Dataset, elsewhere: Callable[[], Sequence[str]]
) -> None:
    """Results of a class that has no labels, here or among those of other splits."""
    truth, found = comparison.truth.boxes, comparison.found.boxes
    others = set(class_names([found])) - set(class_names([truth]))
    known = {class_key(name) for name in elsewhere()} if others else set()
    others = {name for name in others if class_key(name) not in known}
    count = np.isin(found.classes, list(others))[found.labels].sum()
    record(UNMATCHED, dataset.split, count, len(found), others)


def _listed(frames: Sequence[Boxes], classes: tuple[str, ...], side: str) -> Listing:
    """Track ids are kept if every frame with boxes has the column, and it is not blank in all."""
    parts = []
    filled = [boxes for boxes in frames if len(boxes)]
    without = sum(boxes.track_ids is None for boxes in filled)
    tracked = bool(filled) and not without
    if without < len(filled):
        record(_NO_IDS, side, without, len(filled))
    tracked = tracked and any((np.asarray(own.track_ids) < UNTRACKED).any() for own in filled)
    for boxes in (own.relabelled(classes) for own in frames):
        ids = (boxes.track_ids if len(boxes) else boxes.labels) if tracked else None
        levels = np.full(len(boxes), "") if boxes.visibility is None else boxes.visibility
        parts.append(
            Boxes(boxes.geometry, boxes.labels, classes, boxes.scores, None, ids, visibility=levels)
        )
    return Listing.of(parts)


def _renamed(frames: Iterable[Boxes], renaming: Renaming) -> list[Boxes]:
    return [boxes.renamed(renaming.of(boxes.classes)) if renaming else boxes for boxes in frames]


class Tracked(NamedTuple):
    dataset: Dataset  # the frames that had detections
    write: Callable[[Sequence[Path]], None]  # follows them, and fills the files


class ResultFormat:
    """How a layout's results are written, read and scored. Subclass it for a benchmark's own."""

    has_loose_scores = False

    def file_names(self, dataset: Any) -> list[str] | None:
        """The files in a folder of results, or None if results are a single file."""
        return [f"{name}.txt" for name in dataset.ids]

    def require_writable(self, dataset: Any, classes: Sequence[str], out: Path) -> None:
        """Raise before a model of these classes is run, if its boxes could not be written."""

    def require_sequences(self, dataset: Any) -> None:
        """Raise if the layout can never be tracked."""

    def write(
        self, dataset: Any, found: Iterable[Boxes], paths: Sequence[Path], sensors: Sequence[str]
    ) -> None:
        """`found` are each frame's boxes, in its LiDAR's coordinates."""
        write_texts(paths, map(result_rows, found))

    def read(self, dataset: Any, path: Path, partial: bool, renaming: Renaming) -> Results:
        """With `partial`, only the frames that have results. `renaming` is for the labels too."""
        dataset, files = result_files(dataset, path, partial)
        found = [read_boxes(file, results=True) for file in files]
        return PlainResults(dataset, found, renaming)

    def gather(self, dataset: Any, found: Iterable[Boxes]) -> Results:
        """The same as writing these boxes and reading them back."""
        return PlainResults(dataset, list(found))

    def track(self, dataset: Any, detections: Path, partial: bool) -> Tracked:
        results = self.read(dataset, detections, partial, Renaming())
        return Tracked(
            results.dataset, lambda paths: self.write(results.dataset, _tracks(results), paths, ())
        )


def _tracks(results: Results) -> Iterator[Boxes]:
    dataset = results.dataset
    tracker = Tracker(longest_gap=math.inf)  # a dataset has checked its own clock
    for index in progress(range(len(dataset)), "Tracking"):
        scene, time, pose = dataset.moment(index)
        require(time is not None, f"{dataset.root}: tracking needs {dataset.time_hint}")
        yield tracker.update(results.boxes(index), time or 0, pose, scene)


def result_files[D: Dataset](dataset: D, folder: Path, partial: bool) -> tuple[D, list[Path]]:
    """The frames and their results, which may be in a subfolder called `data`.

    With `partial`, only the frames that have a file.
    """
    require(folder.is_dir(), f"{folder}: not a folder; these results are one file for each frame")
    if (folder / "data").is_dir() and not files_in(folder, ".txt"):
        folder /= "data"
    paths = [spelt(folder / f"{name}.txt", ".csv") for name in dataset.ids]
    found = [index for index, path in enumerate(paths) if path.is_file()]
    if len(found) < (1 if partial else len(paths)):
        missing = [path for path in paths if not path.is_file()]
        raise InputError(
            f"{missing[0]}: no such file. {len(missing)} of the {len(paths)} frames of split "
            f"{dataset.split!r} have no result file. A frame with no boxes needs an empty one; "
            "--split chooses other frames, and --partial takes only those with a file"
        )
    return dataset.subset(found), [paths[index] for index in found]


def write_texts(paths: Sequence[Path], texts: Iterable[str]) -> None:
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text, encoding="utf-8")

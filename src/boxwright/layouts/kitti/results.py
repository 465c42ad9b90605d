"""KITTI's result files, and their scores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from boxwright.data.listing import Listing, Renaming, class_names
from boxwright.errors import InputError
from boxwright.geometry import Boxes, Camera
from boxwright.layouts.kitti import rows as kitti_rows
from boxwright.layouts.kitti import scores as kitti
from boxwright.layouts.kitti.convert import boxes_from_rows, levelled
from boxwright.layouts.kitti.dataset import KittiDataset
from boxwright.layouts.results import (
    ResultFormat,
    Results,
    count_unmatched,
    result_files,
    write_texts,
)
from boxwright.metrics.matching import Comparison
from boxwright.metrics.scores import Scores
from boxwright.omissions import Reason, record

# Turns KITTI's camera frame so that z is up. Scoring then needs no calibration files.
_LEVEL = Camera(
    np.eye(3, 4), np.array([[0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1.0]]), (0, 0)
)
_UNSCORED_LABELS = Reason(
    "unscored-class",
    "labels are not scored, since KITTI's metric has only Car, Pedestrian and Cyclist",
    "Give them such a class with --map, as in --map Vehicle=Car, or score with --plain.",
    fatal=1.0,
)


@dataclass
class KittiResults(Results):
    dataset: KittiDataset
    found: Sequence[kitti_rows.Rows]
    renaming: Renaming = field(default_factory=Renaming)  # for the labels

    @cached_property
    def _sides(self) -> tuple[Sequence[kitti_rows.Rows], Sequence[kitti_rows.Rows]]:
        """The labels and the results, in a level camera's frame."""
        labels = list(map(self.dataset.labels, range(len(self.dataset))))
        labels = _renamed_rows(labels, self.renaming)
        if self.dataset.has_placeholder_calibration:
            return list(map(levelled, labels)), list(map(levelled, self.found))
        return labels, self.found

    def boxes(self, index: int) -> Boxes:
        return boxes_from_rows(self.found[index], self.dataset.camera(index))

    def scores(self, loose: bool = False) -> list[Scores]:
        names = [
            name for rows in self._sides[0] for name in rows.types if name != kitti_rows.DONT_CARE
        ]
        others = [name for name in names if name not in kitti_rows.CLASSES]
        record(_UNSCORED_LABELS, self.dataset.split, len(others), len(names), others)
        return [kitti.evaluate(*self._sides, loose)]

    @cached_property
    def comparison(self) -> Comparison:
        sides = []
        for files in self._sides:
            types = [name for rows in files for name in rows.types]
            joined = kitti_rows.Rows(types, np.concatenate([rows.values for rows in files]))
            frames = np.repeat(np.arange(len(files)), [len(rows.types) for rows in files])
            sides.append(Listing(frames[joined.boxed], boxes_from_rows(joined, _LEVEL)))
        classes = class_names([side.boxes for side in sides])
        truth, found = (side._replace(boxes=side.boxes.relabelled(classes)) for side in sides)
        own = (name for name in classes if name not in kitti_rows.CLASSES)
        comparison = Comparison(truth, found, (*kitti.CLASSES, *class_names([found.boxes]), *own))
        count_unmatched(comparison, self.dataset, lambda: kitti_rows.CLASSES)
        return comparison


class KittiFormat(ResultFormat):
    has_loose_scores = True

    def require_sequences(self, dataset: KittiDataset) -> None:
        raise InputError(f"{dataset.root}: has no scenes or timestamps, which tracking needs")

    def write(
        self,
        dataset: KittiDataset,
        found: Iterable[Boxes],
        paths: Sequence[Path],
        sensors: Sequence[str],
    ) -> None:
        write_texts(paths, (dataset.result_rows(k, own).text() for k, own in enumerate(found)))

    def read(self, dataset: KittiDataset, path: Path, partial: bool, renaming: Renaming) -> Results:
        dataset, files = result_files(dataset, path, partial)
        rows = _renamed_rows(list(map(kitti_rows.read_results, files)), renaming)
        return KittiResults(dataset, rows, renaming)

    def gather(self, dataset: KittiDataset, found: Iterable[Boxes]) -> Results:
        return KittiResults(dataset, [dataset.result_rows(k, own) for k, own in enumerate(found)])


def _renamed_rows(files: list[kitti_rows.Rows], renaming: Renaming) -> list[kitti_rows.Rows]:
    return [rows.renamed(renaming.of(rows.types)) for rows in files] if renaming else files

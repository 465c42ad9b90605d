"""Folders of results in the benchmark's submission format: one file for each frame."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from boxwright.data.kitti.convert import rows_from_boxes
from boxwright.data.kitti.dataset import KittiDataset
from boxwright.data.kitti.rows import Rows, read_results
from boxwright.errors import InputError, require
from boxwright.files import files_in
from boxwright.geometry import Boxes


def as_results(dataset: KittiDataset, detections: Iterable[Boxes]) -> Iterator[Rows]:
    """Result rows for the boxes found in each frame of the dataset, in its order."""
    return (rows_from_boxes(boxes, dataset.camera(i)) for i, boxes in enumerate(detections))


def read_result_folder(
    dataset: KittiDataset, folder: Path, partial: bool = False
) -> tuple[KittiDataset, list[Rows]]:
    """The dataset's frames and their results, which may be in a subfolder called `data`.

    With `partial`, only the frames that have a file.
    """
    require(folder.is_dir(), f"{folder}: not a folder; KITTI results are one file for each frame")
    if (folder / "data").is_dir() and not files_in(folder, ".txt"):
        folder /= "data"
    paths = [folder / f"{name}.txt" for name in dataset.ids]
    found = [index for index, path in enumerate(paths) if path.is_file()]
    if len(found) < (1 if partial else len(paths)):
        missing = [path for path in paths if not path.is_file()]
        raise InputError(
            f"{missing[0]}: no such file. {len(missing)} of the {len(paths)} frames of split "
            f"{dataset.split!r} have no result file. A frame with no boxes needs an empty one; "
            "--split chooses other frames, and --partial takes only those with a file"
        )
    return dataset.subset(found), [read_results(paths[index]) for index in found]

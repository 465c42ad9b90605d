"""Datasets in their native layouts: each one's reader, result format and scores. No PyTorch."""

from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from boxwright import plugins
from boxwright.data import Dataset
from boxwright.data.listing import Renaming
from boxwright.errors import InputError, require
from boxwright.files import as_path
from boxwright.geometry import Boxes
from boxwright.layouts.folder.dataset import FolderDataset
from boxwright.layouts.kitti.dataset import COLUMNS as KITTI_COLUMNS
from boxwright.layouts.kitti.dataset import KittiDataset
from boxwright.layouts.kitti.results import KittiFormat
from boxwright.layouts.nuscenes.captures import COLUMNS as NUSCENES_COLUMNS
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.results import NuScenesFormat
from boxwright.layouts.results import ResultFormat, Results
from boxwright.metrics.scores import Scores


class Layout(NamedTuple):
    name: str
    dataset: type[Dataset]  # its reader
    files: str  # what marks it, for the message about a folder that is no dataset
    results: ResultFormat = ResultFormat()
    columns: tuple[str, ...] = ()  # of its .bin scans, when one of them is given by itself


_BUILT_IN = (
    Layout(
        "kitti", KittiDataset, "training/velodyne, label_2 and calib", KittiFormat(), KITTI_COLUMNS
    ),
    Layout(
        "nuscenes",
        NuScenesDataset,
        "a folder of tables such as v1.0-trainval/sample.json",
        NuScenesFormat(),
        NUSCENES_COLUMNS,
    ),
    Layout("folder", FolderDataset, "points/ID.bin and labels/ID.txt"),
)


def every_layout() -> list[Layout]:
    """Those of other packages come first, since one may refine a built-in layout."""
    others = [plugins.load_plugin("layout", name) for name in plugins.installed("layout")]
    for layout in others:
        require(
            isinstance(layout, Layout), f"a boxwright.layouts entry point is no Layout: {layout}"
        )
    return [*others, *_BUILT_IN]


def layout_of(path: Path) -> Layout | None:
    return next((layout for layout in every_layout() if layout.dataset.recognises(path)), None)


def open_dataset(path: str | PathLike[str], split: str | None = None) -> Dataset:
    """A sequence of frames, read from their files as they are asked for.

    With no `split`: the validation split, or every frame if the dataset defines none.
    """
    root = as_path(path, "a dataset")
    return _whole(_reader(root)(root, split))


def open_everything(root: Path) -> Dataset:
    """Every frame, whatever its split."""
    return _whole(_reader(root).everything(root))


def _whole(dataset: Dataset) -> Dataset:
    for name in "root", "folder", "split", "ids", "scans":
        require(hasattr(dataset, name), f"{type(dataset).__name__}.__init__ must set self.{name}")
    return dataset


def _reader(root: Path) -> type[Dataset]:
    require(root.exists(), f"{root}: no such folder")
    if layout := layout_of(root):
        return layout.dataset
    marks = "; ".join(f"{layout.name} has {layout.files}" for layout in every_layout())
    raise InputError(f"{root}: not a dataset. Of the layouts, {marks}")


def result_format(dataset: Dataset) -> ResultFormat:
    formats = {layout.dataset: layout.results for layout in reversed(every_layout())}
    return next(
        (formats[kind] for kind in type(dataset).__mro__ if kind in formats), ResultFormat()
    )


def gathered(dataset: Dataset, found: Iterable[Boxes]) -> Results:
    """The boxes found in each frame, in its LiDAR's coordinates, as if they had been submitted."""
    return result_format(dataset).gather(dataset, found)


def score(dataset: Dataset, found: Iterable[Boxes]) -> Scores:
    """By the layout's first metric."""
    return gathered(dataset, found).scores()[0]


def read_results(
    dataset: Dataset, path: Path, partial: bool = False, renaming: Renaming | None = None
) -> Results:
    require(len(dataset), f"{dataset.folder}: split {dataset.split!r} has no frames")
    return result_format(dataset).read(dataset, path, partial, renaming or Renaming())

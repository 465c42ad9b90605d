"""Datasets in their native layouts, augmentation and the simulator."""

from os import PathLike
from pathlib import Path

from boxwright.data.dataset import Dataset
from boxwright.layouts.folder.dataset import FolderDataset
from boxwright.data.frame import Frame
from boxwright.layouts.kitti.dataset import KittiDataset
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.errors import InputError, require

__all__ = ["Dataset", "Frame", "layout_of", "open_dataset", "open_everything"]

_LAYOUTS = KittiDataset, NuScenesDataset, FolderDataset


def layout_of(path: Path) -> str | None:
    """The name of the folder's layout, if `open_dataset` knows it."""
    return next((kind.layout for kind in _LAYOUTS if kind.recognises(path)), None)


def open_dataset(path: str | PathLike[str], split: str | None = None) -> Dataset:
    """A sequence of frames, read from their files as they are asked for.

    With no `split`: the validation split, or every frame if the dataset defines none.
    """
    require(isinstance(path, str | PathLike), f"a dataset is given by its path, not {path!r:.60}")
    root = Path(path).expanduser()
    require(root.exists(), f"{root}: no such folder")
    for layout in _LAYOUTS:
        if layout.recognises(root):
            return layout(root, split)
    raise InputError(
        f"{root}: not a dataset; KITTI's layout has training/velodyne, label_2 and calib, "
        "nuScenes' has a folder of tables such as v1.0-trainval/sample.json, "
        "and one's own has points/ID.bin and labels/ID.txt"
    )


def open_everything(path: Path) -> Dataset:
    """Every frame, whatever its split. KITTI's test frames come only if there are no others."""
    if layout_of(path) == "kitti" and (usual := KittiDataset(path)).split == "test":
        return usual
    return open_dataset(path, "all")

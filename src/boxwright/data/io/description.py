"""`dataset.toml`: what a dataset's files cannot say. What it declares always wins."""

from pathlib import Path
from typing import Literal

from boxwright.errors import require
from boxwright.files import read_toml
from boxwright.settings import Positive, Settings, Size

NAME = "dataset.toml"
TimeUnit = Literal["s", "ms", "us", "ns"]


class Description(Settings, frozen=True):
    columns: tuple[str, ...] = ()  # of .bin and .npy scans
    intensity_scale: Positive | None = None
    time_unit: TimeUnit | None = None
    frame_rate: Positive | None = None  # for a folder
    label_columns: tuple[str, ...] = ()  # for a folder's label files that have no header
    image_size: tuple[Size, Size] | None = None  # for KITTI's frames that have no image
    lidar: str = ""  # the channel to use, in nuScenes' schema
    view: Literal["camera", "all"] | None = None  # what KITTI's labels cover

    def __post_init__(self) -> None:
        names = [name.casefold() for name in self.columns]
        require(not names or set("xyz") <= set(names), "columns must include x, y and z")
        named = [name for name in names if name != "_"]
        require(len(set(named)) == len(named), "columns names one twice; call an unused one _")


def find_description(*folders: Path) -> tuple[Description, Path]:
    """That of the first folder that has one, and its path. With none, the first is its place."""
    for path in (folder / NAME for folder in folders):
        if path.is_file():
            return read_toml(path, Description), path
    return Description(), folders[0] / NAME

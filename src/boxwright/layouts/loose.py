"""Scans that are given by themselves: one file, or a folder of them."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from boxwright.data.frame import Frame
from boxwright.data.io.clouds import SUFFIXES
from boxwright.data.io.description import Description, find_description
from boxwright.data.io.scans import Scans, scan_files
from boxwright.errors import require
from boxwright.layouts import layout_of

_SCAN_FOLDERS = "points", "lidar", "pointclouds", "velodyne", "samples", "sweeps"


class LooseScans:
    """Scans that lie in a dataset are read as it reads them. `columns` and `intensity_scale` take
    the place of those in a `dataset.toml`.
    """

    def __init__(
        self, source: Path, columns: Sequence[str] = (), intensity_scale: float | None = None
    ) -> None:
        self.paths = scan_files(source) if source.is_dir() else [source]
        require(
            self.paths, f"{source}: is not a dataset and holds no scans ({', '.join(SUFFIXES)})"
        )
        self.folder = folder = self.paths[0].absolute().parent
        held = {folder.name, folder.parent.name}.intersection(_SCAN_FOLDERS)
        roots = [root for root in folder.parents[:2] if held and layout_of(root)]
        declared, toml = find_description(*roots[::-1], folder)
        description = Description(
            tuple(columns) or declared.columns, intensity_scale or declared.intensity_scale
        )
        layout = layout_of(roots[0]) if roots else None
        usual = layout.columns if layout else ()
        sample = partial(scan_files, folder) if roots else self.paths.copy
        self.scans = Scans(sample, description, toml, usual)

    def frame(self, path: Path) -> Frame:
        return Frame.of_scan(path.name, path, self.scans.format)

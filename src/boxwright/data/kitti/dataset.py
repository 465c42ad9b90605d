"""KITTI's folders, read as they are."""

from functools import partial
from pathlib import Path
from typing import Self

from boxwright.console import note
from boxwright.data.frame import Frame
from boxwright.data.kitti.calibration import read_calibration
from boxwright.data.kitti.convert import boxes_from_rows
from boxwright.data.kitti.rows import Rows, read_labels
from boxwright.data.listed import ListedDataset, read_ids
from boxwright.data.sensors import IMAGE_SUFFIXES, image_size, read_scan
from boxwright.errors import require
from boxwright.files import files_in
from boxwright.geometry import Array, Boxes, Camera

CAMERA = "image_2"
USUAL_IMAGE_SIZE = (1242, 375)


class KittiDataset(ListedDataset):
    """The frames of one split, with each scan cut to the camera's view.

    A split is the ids in `ImageSets/NAME.txt`. Without that file, `train` is every frame that is
    not in `val`, `trainval` or `all` is every frame and `test` is everything under `testing/`.
    """

    layout = "kitti"
    point_fields = ("x", "y", "z", "intensity")

    def __init__(self, root: Path, split: str | None = None) -> None:
        # Given the `training` folder itself, the split lists beside it still apply.
        part = root.resolve().name
        inner = part in ("training", "testing") and _holds_frames(root)
        self.root = root.resolve().parent if inner else root
        if split is None:
            testing = part == "testing" if inner else not _holds_frames(self._folder("training"))
            split = "test" if testing else "val" if self.has_split("val") else "trainval"
        self.split = split
        self.folder = self._folder("testing" if split == "test" else "training")
        self.ids = self._ids(split)

    @staticmethod
    def recognises(root: Path) -> bool:
        return any(_holds_frames(root / part) for part in ("training", "testing", "."))

    def __getitem__(self, index: int) -> Frame:
        camera = self.camera(index)
        boxes = boxes_from_rows(self.labels(index), camera) if self.has_labels(index) else None
        points = partial(_read_in_view, self.scan_path(index), camera)
        return Frame(
            self.ids[index], points, boxes, {CAMERA: camera}, point_fields=self.point_fields
        )

    def boxes(self, index: int) -> Boxes:
        return boxes_from_rows(self.labels(index), self.camera(index))

    def label_record(self, index: int) -> str:
        return self.labels(index).text()

    def check_scans(self, index: int, sweeps: int) -> None:
        read_scan(self.scan_path(index), self.point_fields)

    def present(self, sensor: str) -> Self:
        """A camera model leaves out each frame that has no image."""
        kept = [i for i in range(len(self)) if sensor == "lidar" or self.image_path(i)]
        if others := sorted(set(range(len(self))) - set(kept)):
            note(
                f"Leaving out {len(others)} of the {len(self)} frames of split {self.split!r}, "
                f"such as {self.ids[others[0]]}, which have no image in {self.folder / CAMERA}."
            )
        return self.subset(kept)

    def image_path(self, index: int) -> Path | None:
        paths = (self.folder / f"{CAMERA}/{self.ids[index]}{suffix}" for suffix in IMAGE_SUFFIXES)
        return next(filter(Path.is_file, paths), None)

    def scan_path(self, index: int) -> Path:
        return self.folder / f"velodyne/{self.ids[index]}.bin"

    def label_path(self, index: int) -> Path:
        return self.folder / f"label_2/{self.ids[index]}.txt"

    def calibration_path(self, index: int) -> Path:
        return self.folder / f"calib/{self.ids[index]}.txt"

    def sources(self) -> list[Path]:
        paths = self.scan_path, self.label_path, self.calibration_path
        return [path(index) for index in range(len(self)) for path in paths]

    def has_image(self, index: int) -> bool:
        return self.image_path(index) is not None

    def label_files(self) -> list[Path]:
        return files_in(self.folder / "label_2", "")

    def labels(self, index: int) -> Rows:
        """The frame's label file, in KITTI's own terms."""
        path = self.label_path(index)
        require(path.is_file(), f"{path}: no such file; a frame with no objects has an empty one")
        return read_labels(path)

    def camera(self, index: int) -> Camera:
        matrices = read_calibration(self.calibration_path(index))
        path = self.image_path(index)
        return Camera(*matrices, image_size(path) if path else USUAL_IMAGE_SIZE, path)

    def _folder(self, part: str) -> Path:
        return self.root if _holds_frames(self.root) else self.root / part

    def _ids(self, split: str) -> list[str]:
        if self.has_split(split):
            return list(read_ids(self.split_file(split)))
        require(
            split in ("train", "trainval", "all", "test"),
            f"{self.split_file(split)}: no such file; it would list the frames of split {split!r}",
        )
        require(self.folder.is_dir(), f"{self.folder}: no such folder, so no split {split!r}")
        files = files_in(self.folder / "velodyne", ".bin") or files_in(
            self.folder / "label_2", ".txt"
        )
        files = files or [
            f for f in files_in(self.folder / CAMERA, "") if f.suffix in IMAGE_SUFFIXES
        ]
        ids = dict.fromkeys(path.stem for path in files)
        held_out = set(self._ids("val") if split == "train" and self.has_split("val") else [])
        return [name for name in ids if name not in held_out]


def _read_in_view(path: Path, camera: Camera, sweeps: int, drop_near: bool) -> Array:
    points = read_scan(path, KittiDataset.point_fields)
    return points.compress(camera.sees(points), axis=0)


def _holds_frames(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in ("velodyne", "label_2", CAMERA))

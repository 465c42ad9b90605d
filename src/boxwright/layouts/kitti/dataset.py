"""KITTI's folders, read as they are."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import numpy as np

from boxwright.data.dataset import Moment
from boxwright.data.frame import Frame
from boxwright.data.io.clouds import FIELDS
from boxwright.data.io.description import NAME, find_description
from boxwright.data.io.scans import ScanFormat, Scans
from boxwright.data.io.sensors import IMAGE_SUFFIXES, image_size
from boxwright.data.listed import ListedDataset, read_ids
from boxwright.errors import InputError, require
from boxwright.files import files_in, spelt
from boxwright.geometry import Array, Boxes, Camera
from boxwright.layouts.kitti import rows as kitti
from boxwright.layouts.kitti.calibration import read_calibration
from boxwright.layouts.kitti.convert import (
    boxes_from_rows,
    has_lens,
    rows_from_boxes,
    seen_outlines,
)
from boxwright.layouts.kitti.rows import Rows, read_labels
from boxwright.layouts.kitti.usual_split import usual_validation
from boxwright.omissions import Reason, record

CAMERA = "image_2"
COLUMNS = FIELDS[:4]
USUAL_IMAGE_SIZE = (1242, 375)

_SAMPLED_FRAMES = 48
_SHARE_OUTSIDE = 0.05  # of the labels, above which they are not of the camera's view alone
_VIEW_FIX = f'Check the calibration, or give image_size or view = "all" in {NAME}.'

_NO_BOX = Reason(
    "no-3d-box",
    "labels are left out, since their 3D box is a placeholder",
    "Their objects count as background. Give them a size and a place.",
    notable=0.05,
    fatal=1.0,
)
_POINTS_OUT_OF_VIEW = Reason(
    *("out-of-view", "points are left out, since the camera does not see them", _VIEW_FIX),
    notable=0.95,  # of KITTI's own scans, 84% are
    fatal=0.995,
    spoils=("lidar",),
    as_share=True,
)
_BOXES_OUT_OF_VIEW = Reason(
    "out-of-view", "boxes are not written, since they lie outside the image", _VIEW_FIX, 0.8
)


class KittiDataset(ListedDataset):
    """The frames of one split. If only the camera's view is labelled, each scan is cut to it.

    A split is the ids in `ImageSets/NAME.txt`. Without that file, `train` is every frame that is
    not in `val`, `trainval` or `all` is every frame and `test` is everything under `testing/`.
    The whole of KITTI with neither list has the field's usual `val`.
    """

    background_classes = kitti.CLASSES[3:]
    renumbered_splits = ("test",)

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
        places = self.root, self.folder, self.folder / "velodyne"
        self.description, self._toml = find_description(*places)
        scans = partial(files_in, self.folder / "velodyne", ".bin")
        self.scans = Scans(scans, self.description, self._toml, COLUMNS)
        self._view = _View(self)

    @staticmethod
    def recognises(root: Path) -> bool:
        return any(_holds_frames(root / part) for part in ("training", "testing", "."))

    @classmethod
    def everything(cls, root: Path) -> Self:
        """The test frames come only if there are no others."""
        usual = cls(root)
        return usual if usual.split == "test" else cls(root, "all")

    def moment(self, index: int) -> Moment:
        return Moment()

    def frame(self, index: int) -> Frame:
        camera = self.camera(index)
        form = self.scans.format
        cut_to = None if self._view.all_round else camera
        return Frame(
            self.ids[index],
            partial(_read_points, form, self.scan_path(index), cut_to),
            boxes_from_rows(self.labels(index), camera) if self.has_labels(index) else None,
            {CAMERA: camera},
            point_fields=form.fields,
            intensity_scale=form.declared_scale,
            intensities=form.intensities,
        )

    def boxes(self, index: int) -> Boxes:
        return boxes_from_rows(self.labels(index), self.camera(index))

    def result_rows(self, index: int, boxes: Boxes) -> Rows:
        """For boxes in the frame's LiDAR coordinates."""
        rows = rows_from_boxes(boxes, self.camera(index), self._view.all_round)
        left_out = len(boxes) - len(rows.types)
        record(_BOXES_OUT_OF_VIEW, f"frame {self.ids[index]}", left_out, len(boxes))
        return rows

    @property
    def has_placeholder_calibration(self) -> bool:
        """Then its rows lie in the LiDAR's axes. Scoring needs no calibration files."""
        with suppress(InputError):
            return self.camera(0).is_placeholder
        return False

    def label_record(self, index: int) -> str:
        return self.labels(index).text()

    def image_paths(self, index: int) -> list[Path | None]:
        return [_image_of(self.folder, self.ids[index])]

    def scan_path(self, index: int) -> Path:
        return spelt(self.folder / f"velodyne/{self.ids[index]}.bin")

    def label_path(self, index: int) -> Path:
        return spelt(self.folder / f"label_2/{self.ids[index]}.txt")

    def calibration_path(self, index: int) -> Path:
        return spelt(self.folder / f"calib/{self.ids[index]}.txt")

    def sources(self) -> list[Path]:
        paths = self.scan_path, self.label_path, self.calibration_path
        files = [path(index) for index in range(len(self)) for path in paths]
        return [*files, self._toml, self.folder / CAMERA]

    def label_files(self) -> list[Path]:
        return files_in(self.folder / "label_2")

    def labels(self, index: int) -> Rows:
        """The frame's label file, in KITTI's own terms."""
        path = self.label_path(index)
        require(path.is_file(), f"{path}: no such file; a frame with no objects has an empty one")
        rows = read_labels(path)
        objects = len(rows.types) - rows.types.count(kitti.DONT_CARE)
        record(_NO_BOX, path, objects - rows.boxed.sum(), objects)
        return rows

    def camera(self, index: int) -> Camera:
        return self._view.camera(self.folder, self.ids[index])

    def has_split(self, split: str) -> bool:
        return super().has_split(split) or (split in ("train", "val") and bool(self._usual_val))

    @cached_property
    def _usual_val(self) -> list[str]:
        if any(self.split_file(split).is_file() for split in ("train", "val")):
            return []
        return usual_validation(_every_id(self._folder("training")))

    def _folder(self, part: str) -> Path:
        return self.root if _holds_frames(self.root) else self.root / part

    def _ids(self, split: str) -> list[str]:
        if self.split_file(split).is_file():
            return list(read_ids(self.split_file(split)))
        if split == "val" and self._usual_val:
            return self._usual_val
        require(
            split in ("train", "trainval", "all", "test"),
            f"{self.split_file(split)}: no such file; it would list the frames of split {split!r}",
        )
        require(self.folder.is_dir(), f"{self.folder}: no such folder, so no split {split!r}")
        held_out = set(self._ids("val") if split == "train" and self.has_split("val") else [])
        return [name for name in _every_id(self.folder) if name not in held_out]


class _View:
    """What the camera sees and what the labels cover, decided once for all splits."""

    def __init__(self, dataset: KittiDataset) -> None:
        self._description = dataset.description
        self._labelled = dataset._folder("training")

    def camera(self, folder: Path, name: str) -> Camera:
        lens, pose = read_calibration(spelt(folder / f"calib/{name}.txt"))
        image = _image_of(folder, name)
        return Camera(lens, pose, image_size(image) if image else self._size_for(lens), image)

    def _size_for(self, lens: Array) -> tuple[int, int]:
        """As declared, or KITTI's for its own cameras, or with the lens's centre in the middle."""
        centre = lens[:2, 2]
        if self._description.image_size:
            return self._description.image_size
        if (abs(centre - [607, 180]) < [20, 15]).all() or not (
            0 < centre.min() < centre.max() < 1e5
        ):
            return USUAL_IMAGE_SIZE
        return int(np.ceil(2 * centre[0])), int(np.ceil(2 * centre[1]))

    @cached_property
    def all_round(self) -> bool:
        """Whether the labels go beyond the camera's view, or there is no real camera."""
        if self._description.view:
            return self._description.view == "all"
        calibrations = files_in(self._labelled / "calib", ".txt")
        seen = list[bool]()
        for path in calibrations[:: len(calibrations) // _SAMPLED_FRAMES + 1]:
            with suppress(InputError, OSError):  # it is named when its own frame is read
                if not has_lens(camera := self.camera(self._labelled, path.stem)):
                    return True
                rows = read_labels(spelt(self._labelled / f"label_2/{path.stem}.txt"))
                seen += seen_outlines(boxes_from_rows(rows, camera), camera)[1].tolist()
        return seen.count(False) > _SHARE_OUTSIDE * len(seen)


def _read_points(
    form: ScanFormat,
    path: Path,
    camera: Camera | None,
    sweeps: int,
    drop_near: bool,
    fields: Sequence[str],
) -> Array:
    points = form.read(path, fields)
    if camera is None or not has_lens(camera):
        return points
    seen = points.compress(camera.sees(points), axis=0)
    record(_POINTS_OUT_OF_VIEW, path, len(points) - len(seen), len(points))
    return seen


def _image_of(folder: Path, name: str) -> Path | None:
    paths = (folder / f"{CAMERA}/{name}{suffix}" for suffix in IMAGE_SUFFIXES)
    return next(filter(Path.is_file, paths), None)


def _every_id(folder: Path) -> list[str]:
    files = files_in(folder / "velodyne", ".bin") or files_in(folder / "label_2", ".txt")
    files = files or files_in(folder / CAMERA, *IMAGE_SUFFIXES)
    return list(dict.fromkeys(path.stem for path in files))


def _holds_frames(folder: Path) -> bool:
    return any((folder / name).is_dir() for name in ("velodyne", "label_2", CAMERA))

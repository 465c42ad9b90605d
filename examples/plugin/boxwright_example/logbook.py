"""A layout: one JSON file that lists every frame's scan, image, time, split and objects.

    {"camera": {"image_from_cam": 3×4, "cam_from_lidar": 4×4, "size": [width, height]},
     "frames": [{"id": "a", "split": "train", "drive": "monday", "time": 0.1,
                 "scan": "a.npy", "image": "a.png",
                 "objects": [{"class": "Car", "box": [x, y, z, length, width, height, yaw]}]}]}

Its results are the default: plain rows, scored by plain AP.
"""

import msgspec
import numpy as np

import boxwright as bw
from boxwright.data import Dataset
from boxwright.data.io.scans import Scans
from boxwright.layouts import Layout

NAME = "logbook.json"


class Object(msgspec.Struct, rename={"name": "class"}):
    name: str
    box: tuple[float, float, float, float, float, float, float]


class Entry(msgspec.Struct):
    id: str
    split: str
    drive: str
    time: float
    scan: str
    image: str
    objects: list[Object] | None = None


class Lens(msgspec.Struct):
    image_from_cam: list[list[float]]
    cam_from_lidar: list[list[float]]
    size: tuple[int, int]


class Book(msgspec.Struct):
    camera: Lens
    frames: list[Entry]


class Logbook(Dataset):
    def __init__(self, root, split=None):
        try:
            book = msgspec.json.decode((root / NAME).read_bytes(), type=Book)
        except msgspec.DecodeError as error:
            raise bw.InputError(f"{root / NAME}: {error}") from None
        self.root = self.folder = root
        self.lens = book.camera
        self.entries = {e.id: e for e in sorted(book.frames, key=lambda e: (e.drive, e.time))}
        self.split = split or ("val" if self.has_split("val") else "all")
        self.ids = [e.id for e in self.entries.values() if self.split in (e.split, "all")]
        # This decides the scans' columns and intensity scale once, as for the built-in layouts.
        self.scans = Scans.of(root, [root / entry.scan for entry in book.frames])

    @staticmethod
    def recognises(root):
        return (root / NAME).is_file()

    def has_split(self, split):
        return any(entry.split == split for entry in self.entries.values())

    def has_labels(self, index):
        return self.entries[self.ids[index]].objects is not None

    def sensor_path(self, index, sensor):
        entry = self.entries[self.ids[index]]
        return self.root / (entry.scan if sensor == "lidar" else entry.image)

    def sources(self):
        return [self.root / NAME, *self.sensor_paths("lidar")]

    def boxes(self, index):
        objects = self.entries[self.ids[index]].objects
        classes = list(dict.fromkeys(own.name for own in objects))
        geometry = np.reshape([own.box for own in objects], (-1, 7))
        return bw.Boxes(geometry, [classes.index(own.name) for own in objects], classes)

    def frame(self, index):
        entry = self.entries[self.ids[index]]
        camera = bw.Camera(*msgspec.structs.astuple(self.lens), self.sensor_path(index, "camera"))
        return bw.Frame.of_scan(
            entry.id,
            self.sensor_path(index, "lidar"),
            self.scans.format,
            cameras={"front": camera},
            scene=entry.drive,
            timestamp=entry.time,
        )


LOGBOOK = Layout("logbook", Logbook, files=NAME)

"""Submissions: one JSON file with every frame's detections, or its tracks."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from boxwright.console import progress
from boxwright.data.listing import UNMATCHED, Listing, Renaming
from boxwright.errors import InputError, require
from boxwright.files import explain, read_json
from boxwright.geometry import Array, Boxes, quaternion_yaws, yaw_quaternions
from boxwright.layouts.nuscenes import official
from boxwright.layouts.nuscenes.dataset import NuScenesDataset
from boxwright.layouts.nuscenes.tables import Quaternion, Vector, Whole, column
from boxwright.omissions import Reason, record

MAX_BOXES = 500  # in a frame
_SOURCES = ("use_camera", "use_lidar", "use_radar", "use_map", "use_external")
_BATCH = 20_000  # boxes that are Python objects at one time

_OTHER_SPLIT = Reason(
    "other-split", "samples of the results are not in the split", "--split chooses other frames."
)
_NOT_SUBMITTED = Reason(
    "other-class",
    "boxes are not written, since a submission for this dataset has no such class",
    "Train with the dataset's own names.",
)
_SURPLUS = Reason(
    "surplus",
    f"boxes are not written, since they are not finite or not among a frame's best {MAX_BOXES}",
    "Keep fewer, by model.decode.keep.",
    notable=0.1,
)


class _Box(msgspec.Struct, gc=False, omit_defaults=True):
    name_key: ClassVar[str]
    score_key: ClassVar[str]
    translation: Vector
    size: Vector
    rotation: Quaternion


class _Detection(_Box, omit_defaults=True):
    name_key, score_key = "detection_name", "detection_score"
    detection_name: str
    detection_score: float
    attribute_name: str = "unstated"
    velocity: tuple[float | None, float | None] | None = None
    sample_token: str = ""
    num_pts: Whole = -1


class _Track(_Box, omit_defaults=True):
    name_key, score_key = "tracking_name", "tracking_score"
    tracking_name: str
    tracking_score: float
    tracking_id: str | int
    velocity: tuple[float | None, float | None] | None = None
    sample_token: str = ""
    num_pts: Whole = -1


class _File(msgspec.Struct):
    results: dict[str, msgspec.Raw]
    meta: dict[str, Any] = {}


@dataclass(frozen=True)
class Submission:
    """The boxes are in the file's order, which settles ties. Tracks have `track_ids`."""

    dataset: NuScenesDataset  # the frames that were read
    listing: Listing
    meta: dict[str, Any]


def sensors_used(*names: str) -> dict[str, bool]:
    """A submission's `meta`, for sources such as "lidar"."""
    return {key: key.removeprefix("use_") in names for key in _SOURCES}


def read_submission(
    dataset: NuScenesDataset,
    path: Path,
    partial: bool = False,
    renaming: Renaming | None = None,
) -> Submission:
    """The results for the dataset's frames. With `partial`, only for those that the file has.

    `renaming` gives classes of the file new names.
    """
    require(path.is_file(), f"{path}: not a file; nuScenes results are one JSON file")
    file = read_json(path, _File)
    dataset = _covered(dataset, path, file.results, partial)
    places = {token: place for place, token in enumerate(dataset.ids)}
    texts = {token: text for token, text in file.results.items() if token in places}
    meta = file.meta
    del file

    reader = _Reader(dataset, path, _kind(path, texts) or _Detection, renaming or Renaming())
    parts, counts = [], []
    for token in progress(list(texts), "Reading results"):
        counts.append(reader.add(token, texts.pop(token)))
        if reader.waiting > _BATCH or not texts:
            parts.append(reader.take())
    frames = np.repeat([places[token] for token in reader.tokens], counts).astype(np.int64)
    listing = Listing(frames, Boxes.joined(parts))
    scored = reader.classes[: reader.scored]
    others = listing.boxes.labels >= len(scored)
    names = {reader.classes[label] for label in np.unique(listing.boxes.labels[others])}
    record(UNMATCHED, path, others.sum(), len(others), names)
    listing = listing.where(~others) if names else listing
    return Submission(dataset, listing._replace(boxes=replace(listing.boxes, classes=scored)), meta)


def _covered(
    dataset: NuScenesDataset, path: Path, results: Mapping[str, object], partial: bool
) -> NuScenesDataset:
    found = [index for index, token in enumerate(dataset.ids) if token in results]
    split = f"split {dataset.split!r}"
    require(
        found,
        f"{path}: holds results for another split: none of its {len(results)} samples is among "
        f"the {len(dataset)} of {split}. --split chooses other frames",
    )
    if len(found) < len(dataset) and not partial:
        missing = next(token for token in dataset.ids if token not in results)
        raise InputError(
            f"{path}: {len(dataset) - len(found)} of the {len(dataset)} samples of {split} have no "
            f"results, such as {missing}. A sample with no boxes needs an empty list; --split "
            "chooses other frames, and --partial takes only those in the file"
        )
    if len(found) < len(results):
        if strangers := set(results).difference(dataset.all_ids()):
            raise InputError(f"{path}: sample {min(strangers)} is not in {dataset.folder}")
        record(_OTHER_SPLIT, path, len(results) - len(found), len(results))
    return dataset.subset(found)


def _kind(path: Path, texts: Mapping[str, msgspec.Raw]) -> type[_Box] | None:
    """Told from the first box, if there is one."""
    decoder = msgspec.json.Decoder(list[dict[str, Any]])
    for token, text in texts.items():
        for box in _decode(decoder, path, token, text):
            return _Track if box.keys() & {"tracking_id", "tracking_name"} else _Detection
    return None


def _decode(decoder: msgspec.json.Decoder[Any], path: Path, token: str, text: msgspec.Raw) -> Any:
    try:
        return decoder.decode(text)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path}, sample {token}: {explain(error)}") from None


class _Reader:
    """Decodes samples one by one, and turns them into arrays a batch at a time."""

    def __init__(
        self, dataset: NuScenesDataset, path: Path, kind: type[_Box], renaming: Renaming
    ) -> None:
        self.path, self.kind, self.decoder = path, kind, msgspec.json.Decoder(list[kind])  # type: ignore[valid-type]
        own = dataset.tracked_classes if kind is _Track else dataset.scored_classes
        # A model of nuScenes itself may be tried on a dataset that has only some of its classes.
        others = () if dataset.is_official else official.CLASSES
        self.classes = tuple(dict.fromkeys([*own, *others]))
        self.scored = len(own)
        self._renaming = renaming
        self.attributes = list(dict.fromkeys(["", *official.ATTRIBUTES, *dataset.attributes]))
        self.tokens: list[str] = []
        self._rows: list[Any] = []
        self._owners: list[str] = []
        self._tracks: dict[str | int, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._rows)

    def add(self, token: str, text: msgspec.Raw) -> int:
        rows = _decode(self.decoder, self.path, token, text)
        where = f"{self.path}, sample {token}"
        require(len(rows) <= MAX_BOXES, f"{where}: has {len(rows)} boxes; the limit is {MAX_BOXES}")
        if others := set(map(attrgetter("sample_token"), rows)) - {token, ""}:
            raise InputError(f"{where}: holds a box whose sample_token is {min(others)}")
        self.tokens.append(token)
        self._rows += rows
        self._owners += [token] * len(rows)
        return len(rows)

    def take(self) -> Boxes:
        rows, kind = self._rows, self.kind
        geometry = np.empty((len(rows), 7))
        geometry[:, :3] = column(rows, "translation", width=3)
        geometry[:, [4, 3, 5]] = column(rows, "size", width=3)
        geometry[:, 6] = quaternion_yaws(column(rows, "rotation", width=4))
        for i in np.flatnonzero((geometry[:, 3:6] < 0).any(axis=1))[:1]:
            raise InputError(f"{self.path}, sample {self._owners[i]}: a box has a negative size")
        if None in map(attrgetter("velocity"), rows):
            for row in rows:
                row.velocity = row.velocity or (None, None)
        boxes = Boxes(
            geometry,
            self._indices(kind.name_key, self.classes, **self._other_names()),
            self.classes,
            column(rows, kind.score_key),
            column(rows, "velocity", width=2),
            lidar_points=column(rows, "num_pts", np.int64),
            radar_points=np.zeros(len(rows), np.int8),
        )
        if kind is _Track:
            ids = [self._tracks.setdefault(row.tracking_id, len(self._tracks)) for row in rows]
            boxes = replace(boxes, track_ids=np.array(ids, np.int64))
        else:
            places = self._indices("attribute_name", self.attributes, unstated=0)
            boxes = replace(boxes, attributes=np.array(self.attributes, object)[places])
        self._rows, self._owners = [], []
        return boxes

    def _other_names(self) -> dict[str, int]:
        """The classes of the rows' names that are renamed."""
        if not self._renaming:
            return {}
        places = {name.casefold(): place for place, name in enumerate(self.classes)}
        names = set(map(attrgetter(self.kind.name_key), self._rows))
        meant = {name: new.casefold() for name, new in self._renaming.of(names).items()}
        return {name: places[new] for name, new in meant.items() if new in places}

    def _indices(self, key: str, names: Sequence[str], /, **more: int) -> Array:
        places = {name: place for place, name in enumerate(names)} | more
        values = map(attrgetter(key), self._rows)
        try:
            return np.fromiter(map(places.__getitem__, values), np.int64, len(self._rows))
        except KeyError as error:
            owner = self._owners[len(self._rows) - len(list(values)) - 1]
            known = ", ".join(filter(None, names))
            raise InputError(
                f"{self.path}, sample {owner}: unknown {key} {error}; it must be one of {known}"
            ) from None


def as_submitted(dataset: NuScenesDataset, index: int, boxes: Boxes) -> Boxes:
    """What is submitted for the boxes found in a frame, which are in its LiDAR's coordinates.

    They are the best 500 of the classes that are scored, with attributes that follow from speed.
    """
    assert boxes.scores is not None
    tracks = boxes.track_ids is not None
    source = f"sample {dataset.ids[index]}"
    scored = {n.casefold() for n in dataset.scored_classes}
    others = [name for name in boxes.names if name.casefold() not in scored]
    record(_NOT_SUBMITTED, source, len(others), len(boxes), others)
    boxes = boxes.relabelled(dataset.tracked_classes if tracks else dataset.scored_classes)
    assert boxes.scores is not None
    order = np.argsort(-boxes.scores, kind="stable")
    count = len(boxes)
    sound = np.isfinite(boxes.geometry).all(axis=1) & np.isfinite(boxes.scores)
    boxes = boxes[order[sound[order]][:MAX_BOXES]]
    record(_SURPLUS, source, count - len(boxes), count)
    boxes = boxes.to_world(dataset.world_from_lidar(index))
    velocities = np.zeros((len(boxes), 2)) if boxes.velocities is None else boxes.velocities
    usual = official.USUAL_ATTRIBUTES if dataset.background_classes else {}
    choices = np.array([usual.get(name, ("", "")) for name in boxes.classes], object)
    moving = (np.hypot(*velocities.T) > official.MOVING).astype(int)
    return replace(boxes, velocities=velocities, attributes=choices[boxes.labels, moving])


def write_submission(
    path: Path, ids: Sequence[str], frames: Iterable[Boxes], meta: Mapping[str, Any]
) -> None:
    """Write each frame's boxes, which are in world coordinates."""
    with path.open("wb") as file:
        file.write(b'{"meta":%b,"results":{' % msgspec.json.encode(meta))
        for number, (token, boxes) in enumerate(zip(ids, frames, strict=True)):
            entry = msgspec.json.encode({token: _rows(token, boxes)})[1:-1]
            file.write(b",\n" + entry if number else entry)
        file.write(b"}}\n")


def _rows(token: str, boxes: Boxes) -> list[_Box]:
    assert boxes.scores is not None and boxes.velocities is not None
    geometry, tracks = boxes.geometry, boxes.track_ids
    last = boxes.attributes if tracks is None else tracks.astype(str)
    assert last is not None
    return list(
        map(
            _Detection if tracks is None else _Track,
            geometry[:, :3].tolist(),
            geometry[:, [4, 3, 5]].tolist(),
            yaw_quaternions(geometry[:, 6]).tolist(),
            boxes.names,
            boxes.scores.tolist(),
            last.tolist(),
            np.nan_to_num(boxes.velocities, posinf=0, neginf=0).tolist(),
            [token] * len(boxes),
        )
    )

"""One pass over a dataset: its counts and ranges, and what is wrong with it."""

import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from boxwright.checks.cameras import misfit
from boxwright.checks.classes import shape_findings, split_findings
from boxwright.checks.findings import ALL, Finding, some
from boxwright.checks.readings import convention_findings, lone_findings, point_counts
from boxwright.console import progress
from boxwright.data import Dataset, Frame
from boxwright.data.io.intensity import MixedScalesError
from boxwright.data.listed import ListedDataset
from boxwright.errors import InputError
from boxwright.geometry import Array
from boxwright.omissions import Ledger, Omission


@dataclass(frozen=True)
class Survey:
    counts: dict[str, int]
    ranges: dict[str, list[float]]  # each point field's least and greatest value
    classes: dict[str, dict[str, Any]]  # each one's boxes, median size and median points
    findings: list[Finding]


@dataclass
class _Tally:
    names: list[str] = field(default_factory=list)
    places: list[str] = field(default_factory=list)  # of each box, for messages
    boxes: list[Array] = field(default_factory=lambda: [np.empty((0, 7))])
    held: list[Array] = field(default_factory=lambda: [np.empty((0, 17), int)])  # -1 if not known
    extremes: list[Array] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    unreadable: dict[str, tuple[str, ...]] = field(default_factory=dict)
    mixed_scales: list[str] = field(default_factory=list)
    scans: dict[tuple[int, int], list[str]] = field(default_factory=lambda: defaultdict(list))
    classes: dict[str, set[str]] = field(default_factory=dict)  # of each frame's labels, by id
    misfits: dict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    def add(self, frame: Frame, source: str, scanned: bool) -> None:
        points = None
        try:
            points = frame.read_points(1) if scanned else None
        except MixedScalesError as error:
            self.mixed_scales.append(str(error).partition(". Bring")[0])
        except InputError as error:
            self.unreadable[str(error)] = ("lidar",)
        if points is not None and len(points):
            self.counts["points"] += len(points)
            columns = np.ascontiguousarray(points.T)
            self.scans[len(points), zlib.crc32(columns.data)].append(frame.id)
            self.extremes += [columns.min(1), columns.max(1)]
        for name, camera in frame.cameras.items():
            if camera.image is not None and (wrong := misfit(camera, points)):
                self.misfits[f"{name} {wrong[0]}", wrong[1]].append(frame.id)
        if (boxes := frame.boxes) is not None:
            held = (
                np.full((len(boxes), 17), -1)
                if points is None
                else point_counts(points, boxes.geometry)
            )
            held[boxes.unseen | (boxes.lidar_points == 0)] = -1  # the dataset says so itself
            self.counts.update({"labelled frames": 1, "boxes": len(boxes)})
            self.names += boxes.names
            self.classes[frame.id] = set(boxes.names)
            self.places += [f"{source}, box {k + 1} ({name})" for k, name in enumerate(boxes.names)]
            self.boxes.append(boxes.geometry)
            self.held.append(held)


def check(dataset: Dataset, most: int | None = None, opening: Sequence[Omission] = ()) -> Survey:
    """With `most`, the files of only that many frames, evenly spread, are read.

    `opening` is what was left out when the dataset was opened.
    """
    tally = _Tally()
    sample = dataset.sample(most or len(dataset))
    scanned = any(map(sample.has_scan, range(len(sample))))
    with Ledger() as ledger:
        for index in progress(range(len(sample)), "Checking"):
            try:
                tally.add(sample[index], sample.label_source(index), scanned)
            except InputError as error:
                tally.unreadable[str(error)] = ALL

    boxes = np.concatenate(tally.boxes)
    held = np.concatenate(tally.held)
    names = np.array(tally.names)
    classes = {}
    for name, count in Counter(tally.names).most_common():
        known = held[(names == name) & (held[:, -1] >= 0), -1]
        size = np.median(boxes[names == name, 3:6], 0).round(2).tolist()
        classes[name] = {
            "boxes": count,
            "size": size,
            "points": int(np.median(known)) if len(known) else None,
        }
    limits = (
        zip(np.min(tally.extremes, 0).tolist(), np.max(tally.extremes, 0).tolist(), strict=True)
        if tally.extremes
        else ()
    )
    ranges = {
        name: list(pair)
        for name, pair in zip(dataset.point_fields if tally.extremes else (), limits, strict=True)
    }
    with Ledger():  # opening the other splits would count the same again
        of_layout = list(_layout_findings(dataset))
    findings = [
        *_file_findings(tally),
        *_box_findings(boxes, held, tally),
        *of_layout,
        *(split_findings(dataset, tally.classes) if len(sample) == len(dataset) else ()),
        *(
            Finding(
                own.reason.code,
                own.evidence,
                own.reason.fix,
                own.reason.spoils if own.is_fatal else (),
            )
            for own in {own.reason: own for own in (*opening, *ledger.notable())}.values()
        ),
    ]
    if not len(dataset):
        fix = "Put scans or images where the layout has them, in a format that is read."
        findings.append(Finding("no-frames", f"{dataset.folder} has no frames.", fix, ALL))
    findings.sort(key=lambda finding: not finding.spoils)
    return Survey({"frames": len(sample), **tally.counts}, ranges, classes, findings)


def _file_findings(tally: _Tally) -> Iterator[Finding]:
    if tally.unreadable:
        spoils = max(tally.unreadable.values(), key=len)
        yield Finding(
            "unreadable", some(list(tally.unreadable)), "Mend or remove each such file.", spoils
        )
    if tally.mixed_scales:
        fix = "Bring all scans to one scale."
        yield Finding("intensity-scales", f"{some(tally.mixed_scales)}.", fix, ("lidar",))
    if repeated := [" = ".join(ids[:4]) for ids in tally.scans.values() if len(ids) > 1]:
        fix = "Keep one of each. A copy in the other split raises the validation scores."
        yield Finding("duplicate-scan", f"These frames have the same scan: {some(repeated)}.", fix)
    for (wrong, fix), frames in list(tally.misfits.items())[:10]:
        yield Finding("calibration", f"Camera {wrong}, in frame {some(frames)}.", fix, ("camera",))
    spellings = defaultdict(list)
    for name, count in Counter(tally.names).items():
        spellings[name.casefold()].append(f"{name} ({count})")
    if mixed := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        fix = "They are trained as one class. Give them one spelling, or names that differ by more."
        yield Finding("class-case", f"Class names differ only in case: {some(mixed)}.", fix)


def _box_findings(boxes: Array, held: Array, tally: _Tally) -> Iterator[Finding]:
    solid = (boxes[:, 3:6] > 0).all(1)
    places = np.array(tally.places, object)
    if not solid.all():
        evidence = f"A side is 0 or less in {some(places[~solid].tolist())}."
        yield Finding("non-positive-size", evidence, "Give each box three sides above 0.", ALL)
    known = solid & (held[:, -1] >= 0)
    conventions = convention_findings(held[known], boxes[known])
    yield from conventions
    if conventions:
        return
    yield from shape_findings(boxes[solid], np.array(tally.names)[solid])
    boxes, held, places = boxes[known], held[known], places[known]
    labels = np.unique([name.casefold() for name in tally.names], return_inverse=True)[1][known]
    yield from lone_findings(held, boxes, labels, places.tolist())
    if (empty := held[:, -1] == 0).any():
        evidence = (
            f"{empty.sum()} of {len(empty)} boxes hold no point: {some(places[empty].tolist())}."
        )
        if empty.mean() > 0.5:
            fix = "Give the labels in metres in their own scan's frame, under its name."
            yield Finding("empty-box", evidence, fix, ("lidar",))
        else:
            yield Finding(
                "empty-box",
                evidence,
                "Look at them with `boxwright view`. Hidden objects are usual.",
            )


def _layout_findings(dataset: Dataset) -> Iterator[Finding]:
    if not isinstance(dataset, ListedDataset):
        return
    whole = dataset.everything(dataset.root)
    paths = [whole.label_path(index) for index in range(len(whole))]
    files = set(whole.label_files())
    if alone := [str(whole.scan_path(k)) for k, path in enumerate(paths) if path not in files]:
        fix = "They are not trained on. A frame with no objects needs an empty label file."
        yield Finding("unpaired", f"These have no label file: {some(alone)}.", fix)
    if strays := sorted(files - set(paths)):
        fix = "Name each as its scan is named, with the suffix of the other labels."
        evidence = f"These labels belong to no frame: {some(strays)}."
        yield Finding("unpaired", evidence, fix, ALL if files.isdisjoint(paths) else ())
    if dataset.has_split("train") and dataset.has_split("val"):
        try:
            train, val = (set(dataset.with_split(split).ids) for split in ("train", "val"))
        except InputError as error:
            yield Finding("unreadable", str(error), "Mend the list.", ALL)
            return
        if both := sorted(train & val):
            fix = "Take them out of one, or the validation scores will be too high."
            yield Finding(
                "split-overlap", f"These frames are in both train and val: {some(both)}.", fix
            )

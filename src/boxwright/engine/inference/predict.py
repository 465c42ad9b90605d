"""Running a detector over a dataset or loose scans, and writing what it finds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from boxwright.console import note, progress
from boxwright.data import Dataset
from boxwright.data.dataset import with_sensors
from boxwright.data.ground import SURVEYED
from boxwright.data.io.rows import result_rows
from boxwright.data.provenance import as_trained
from boxwright.engine.distributed.world import ALONE, World
from boxwright.engine.inference.detector import Detector
from boxwright.engine.inference.sharing import detect_shared, shared
from boxwright.errors import InputError, require
from boxwright.files import checksum, fingerprints, some_checksums
from boxwright.layouts import open_dataset, result_format
from boxwright.layouts.loose import LooseScans
from boxwright.layouts.results import write_texts
from boxwright.omissions import Ledger, Reason, record
from boxwright.outputs import Origin, Output
from boxwright.outputs.records import read_record

_ORPHANED = Reason(
    "stale",
    "result files are from an earlier run, on scans that are no longer in the folder",
    "Delete them if they are not wanted.",
)


@dataclass(frozen=True)
class Prediction:
    """One run of `predict`. Nothing is written unless every frame could be read."""

    detector: Detector
    model: Path  # its file
    out: Path
    force: bool = False
    tracks: bool = False
    world: World = ALONE

    def of_dataset(self, source: Path, split: str | None = None, partial: bool = False) -> int:
        """Write the dataset's official result format, and return the number of frames."""
        detector = self.detector
        with Ledger() as ledger:
            dataset = self._split(source, split)
            dataset = with_sensors(dataset, detector.sensors) if partial else dataset
            for index in range(len(dataset)) if "camera" in detector.sensors else ():
                detector.check(dataset, index)
            output = self._output_for(dataset) if self.world.is_main else None
            note(f"Predicting on {detector.runtime}.")
            detector.survey(dataset)  # the whole of it, in each process
            found = detect_shared(detector, dataset, self.world, self.tracks)
            if output:
                with output.writing() as paths:
                    found = progress(found, "Predicting", len(dataset))
                    result_format(dataset).write(dataset, found, paths, detector.sensors)
                    ledger.settle()
        return len(dataset)

    def of_scans(
        self, source: Path, columns: Sequence[str] = (), intensity_scale: float | None = None
    ) -> int:
        """Loose scans have no calibration, so each gets a file of plain rows in its own frame.

        For a single scan, `out` may be the `.txt` file itself.
        """
        if self.tracks or self.detector.sensors != ("lidar",):
            needs = "tracking needs" if self.tracks else "a camera model needs for its calibration"
            raise InputError(f"{source}: is not a dataset, which {needs}")
        with Ledger() as ledger:
            scans = LooseScans(source, columns, intensity_scale)
            world = self.world
            ids = [path.stem for path in scans.paths]
            count = len(scans.paths)
            require(len(set(ids)) == count, f"{source}: two of its scans have the same name")
            single = source.is_file() and self.out.suffix.lower() == ".txt"
            names = None if single else [f"{name}.txt" for name in ids]
            origin = self.origin(scans.folder, "", ids, scans.paths)
            output = Output(self.out, names, origin, self.force) if world.is_main else None
            own = scans.paths[
                count * world.rank // world.size : count * (world.rank + 1) // world.size
            ]
            frames = map(scans.frame, progress(own, "Predicting"))
            note(f"Predicting on {self.detector.runtime}.")
            sample = [*map(scans.frame, scans.paths[:: -(-count // SURVEYED)])]
            found = self.detector.detect_scans(frames, sample)
            texts = shared((result_rows(replace(boxes, velocities=None)) for boxes in found), world)
            if output:
                with output.writing() as paths:
                    write_texts(paths, texts)
                    if source.is_dir() and self.out.is_dir():
                        self._count_orphans(origin, output.names)
                    ledger.settle()
        return count

    def origin(
        self,
        folder: Path,
        split: str,
        ids: Sequence[str],
        paths: Sequence[Path | None],
        held_out: Sequence[str] = (),
    ) -> Origin:
        header, trained_on = self.detector.header, None
        if header and header.trained_on is not None:
            seen = set(header.trained_on)
            trained_on = tuple(
                n for n, own in zip(ids, fingerprints(paths), strict=True) if own in seen
            )
        return Origin(
            command="predict",
            kind="tracks" if self.tracks else "detections",
            model=str(self.model.resolve()),
            model_checksum=checksum(self.model),
            dataset=str(folder.resolve()),
            split=split,
            sensor=self.detector.sensor,
            checksums=some_checksums(ids, paths),
            trained_on=trained_on,
            held_out=tuple(held_out),
        )

    def _count_orphans(self, origin: Origin, names: Sequence[str]) -> None:
        """Earlier results for this folder whose scans have gone. They stay."""
        entries = read_record(self.out.resolve()).entries
        own = (
            entry for entry in entries if entry.origin.is_by(origin) and entry.origin.is_of(origin)
        )
        earlier = {name for entry in own for name in entry.files}
        orphans = [name for name in earlier - set(names) if (self.out / name).is_file()]
        record(_ORPHANED, self.out, len(orphans), len(orphans) + len(names), orphans)

    def _split(self, source: Path, split: str | None) -> Dataset:
        dataset = open_dataset(source, split)
        header = self.detector.header
        require(len(dataset), f"{source}: split {dataset.split!r} has no frames")
        if self.tracks:
            result_format(dataset).require_sequences(dataset)
        if header and header.held_out and dataset.chosen_val:
            # Another dataset may have the same ids.
            earlier = open_dataset(source, "val").holding_out(header.held_out)
            now = zip(earlier.ids, earlier.fingerprints(self.detector.sensor), strict=True)
            if any(own and header.held_out.get(name) == own for name, own in now):
                return as_trained(dataset, list(header.held_out))
        return dataset

    def _output_for(self, dataset: Dataset) -> Output:
        form = result_format(dataset)
        form.require_writable(dataset, self.detector.classes, self.out)
        frames = dataset.ids, dataset.sensor_paths(self.detector.sensor)
        origin = self.origin(dataset.folder, dataset.split, *frames, dataset.chosen_val)
        return Output(self.out, form.file_names(dataset), origin, self.force, dataset)

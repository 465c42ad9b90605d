"""From a file of detections to a file of tracks."""

from pathlib import Path

from msgspec.structs import replace

from boxwright.data import Dataset
from boxwright.data.provenance import traced
from boxwright.layouts import result_format
from boxwright.outputs import Origin, Output


def track_file(
    dataset: Dataset, detections: Path, out: Path, partial: bool = False, force: bool = False
) -> int:
    """Write tracks in the dataset's format, and return the number of frames."""
    form = result_format(dataset)
    form.require_sequences(dataset)
    dataset, provenance = traced(dataset, detections)
    origin = replace(
        provenance.origin or Origin("", "", model=str(detections.resolve())),
        command="track",
        kind="tracks",
        dataset=str(dataset.folder.resolve()),
        split=dataset.split,
    )
    tracks = form.track(dataset, detections, partial)
    output = Output(out, form.file_names(tracks.dataset), origin, force, dataset)
    with output.writing() as paths:
        tracks.write(paths)
    return len(tracks.dataset)

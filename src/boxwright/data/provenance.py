"""Where results came from: what `predict` records of its input, and what their readers are told."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from boxwright.console import note
from boxwright.data.dataset import Dataset
from boxwright.errors import require
from boxwright.files import checksum, some_checksums
from boxwright.outputs import Origin, recorded


class Provenance(NamedTuple):
    origin: Origin | None  # None for results that have no record
    trained_on: frozenset[str]  # ids


def traced[D: Dataset](dataset: D, results: Path) -> tuple[D, Provenance]:
    """The frames that the results are for, and what is known of them. Stale ones get a note."""
    entries = recorded(results)
    if held_out := next((e.origin.held_out for e in entries[::-1] if e.origin.held_out), ()):
        dataset = as_trained(dataset, held_out)
    if results.is_dir():
        names = {f"{name}.txt" for name in dataset.ids}
        entries = [entry for entry in entries if not names.isdisjoint(entry.files)]
    origins = [entry.origin for entry in entries]
    for origin in origins:
        apart = {origin.split, dataset.split}.intersection(dataset.renumbered_splits)
        require(
            not (apart and origin.split) or origin.split == dataset.split,
            f"{results}: holds {origin}. Split {dataset.split!r} has other frames by those ids",
        )
    if len({origin.model_checksum for origin in origins}) > 1:
        note(f"{results}: its files are from different versions of {origins[0].model}.")
    elif origins and _model_has_changed(origins[0]):
        note(f"{results}: {origins[0].model} has changed since it made these. Predict again.")
    if any(_frames_differ(dataset, origin) for origin in origins):
        note(f"{results}: was made from other scans or images than {dataset.folder} now has.")
    trained_on = {name for origin in origins for name in origin.trained_on or ()}
    return dataset, Provenance(origins[-1] if origins else None, frozenset(trained_on))


def as_trained[D: Dataset](dataset: D, held_out: Sequence[str]) -> D:
    """With the validation split that training chose, which frames added since would have moved."""
    earlier = dataset.holding_out(held_out)
    if earlier.ids != dataset.ids:
        note(
            f"Split 'val' is the {len(held_out)} frames that the model's training held out. The "
            f"dataset has changed since; to choose others, {dataset.split_hint}."
        )
    return earlier


def trained_frames(dataset: Dataset, provenance: Provenance) -> int:
    """How many of the frames the model was trained on, with a note if any are or may be."""
    count = len(provenance.trained_on.intersection(dataset.ids))
    is_known = provenance.origin and provenance.origin.trained_on is not None
    if count:
        note(
            f"The model was trained on {count} of these {len(dataset)} frames, so the scores show "
            f"a fit and not an accuracy. To hold frames out, {dataset.split_hint}."
        )
    elif not is_known and dataset.split in ("train", "mini_train", "trainval", "all"):
        note(f"Split {dataset.split!r} holds the frames that training takes by default.")
    return count


def _model_has_changed(origin: Origin) -> bool:
    path = Path(origin.model)
    known = origin.model_checksum
    return known is not None and path.is_file() and checksum(path) != known


def _frames_differ(dataset: Dataset, origin: Origin) -> bool:
    sample = dataset.subset(k for k, name in enumerate(dataset.ids) if name in origin.checksums)
    now = some_checksums(sample.ids, sample.sensor_paths(origin.sensor))
    return any(own != origin.checksums[name] for name, own in now.items())

"""Putting a simulated dataset in its place."""

import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from boxwright.console import progress
from boxwright.errors import require
from boxwright.files import read_ahead


@contextmanager
def new_dataset(out: Path, force: bool, whole: Sequence[str] = ()) -> Iterator[Path]:
    """A scratch folder. Once filled, what its folders hold replaces its namesakes in `out`. The
    folders in `whole` replace theirs entirely.
    """
    out.mkdir(parents=True, exist_ok=True)
    require(
        force or all(path.name.startswith(".") for path in out.iterdir()),
        f"{out}: is not empty. Use another --out, or --force to replace the dataset in it.",
    )
    with TemporaryDirectory(prefix=".partial-", dir=out) as name:
        scratch = Path(name)
        yield scratch
        entries = (
            own
            for top in scratch.iterdir()
            for own in (top.iterdir() if top.is_dir() and top.name not in whole else [top])
        )
        for number, entry in enumerate(sorted(entries)):
            target = out / entry.relative_to(scratch)
            target.parent.mkdir(exist_ok=True)
            if target.exists():
                shutil.move(target, scratch / f"old-{number}")
            shutil.move(entry, target)


def write_frames(root: Path, train: int, val: int, write: Callable[[str], None]) -> None:
    """Call `write` with each frame's id, in threads, and list the two splits in `ImageSets`."""
    ids = [f"{number:06d}" for number in range(train + val)]
    for _ in progress(read_ahead(write, ids, os.cpu_count() or 1), "Simulating", len(ids)):
        pass
    (root / "ImageSets").mkdir()
    for split, members in {"train": ids[:train], "val": ids[train:]}.items():
        (root / f"ImageSets/{split}.txt").write_text("".join(f"{i}\n" for i in members))

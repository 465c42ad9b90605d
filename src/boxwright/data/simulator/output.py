"""Putting a simulated dataset in its place."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from boxwright.errors import require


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

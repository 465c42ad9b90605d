"""Putting a simulated dataset in its place."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from boxwright.errors import require


@contextmanager
def new_dataset(out: Path, force: bool) -> Iterator[Path]:
    """A scratch folder. Once it is filled, its entries replace their namesakes in `out`."""
    out.mkdir(parents=True, exist_ok=True)
    require(
        force or all(path.name.startswith(".") for path in out.iterdir()),
        f"{out}: is not empty. Use another --out, or --force to replace the dataset in it.",
    )
    with TemporaryDirectory(prefix=".partial-", dir=out) as name:
        yield (scratch := Path(name))
        for entry in sorted(scratch.iterdir()):
            if (out / entry.name).exists():
                shutil.move(out / entry.name, scratch / f"old-{entry.name}")
            entry.rename(out / entry.name)

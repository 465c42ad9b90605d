"""Notes and progress bars. Both go to standard error, leaving standard output to results."""

import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

T = TypeVar("T")


def note(message: str) -> None:
    """Tell the user something that does not stop the work."""
    print(message, file=sys.stderr, flush=True)


def progress(
    items: Iterable[T], description: str, total: int | None = None, done: int = 0
) -> Iterator[T]:
    """Iterate under a progress bar, which is drawn only on a terminal."""
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not console.is_terminal,
    ) as bar:
        yield from bar.track(items, total, done, description=description, update_period=0.5)

"""Notes and progress bars. Both go to standard error, leaving standard output to results."""

import os
import sys
import time
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import NoReturn

quiet = False  # in all but the first of several processes
GRACE = 2  # seconds, in which the launcher or the first process may name a failure's cause


def note(message: str) -> None:
    """Tell the user something that does not stop the work."""
    if not quiet:
        with suppress(OSError):  # such as a log file on a full disk
            print(message, file=sys.stderr, flush=True)


def explained(error: Exception) -> str:
    named = isinstance(error, OSError) and error.filename
    return f"{error.filename}: {error.strerror}" if named else str(error)  # type: ignore[attr-defined]


def first_line(error: object) -> str:
    """Of a library's exception or warning, short enough to quote."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:200].rstrip(". ")


def complain(message: str) -> None:
    time.sleep(GRACE * quiet)  # if every process has this error, it is printed once
    print(f"error: {message}", file=sys.stderr, flush=True)


def fail_now(message: str, status: int) -> NoReturn:
    """End the process from any thread, with no cleaning up that could wait for another."""
    try:
        complain(message)
    finally:
        os._exit(status)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def progress[T](
    items: Iterable[T], description: str, total: int | None = None, done: int = 0
) -> Generator[T]:
    """Iterate under a progress bar, which is drawn only on a terminal."""
    if quiet or not sys.stderr.isatty():
        yield from items
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
    ) as bar:
        yield from bar.track(items, total, done, description=description, update_period=0.5)

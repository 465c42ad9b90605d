"""Putting off SIGTERM and Ctrl+C until a checkpoint is written."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_STOPS = signal.SIGINT, signal.SIGTERM


@contextmanager
def deferred_stops() -> Iterator[list[int]]:
    """A list of the signals that have come. A second Ctrl+C is not put off."""
    asked: list[int] = []

    def record(number: int, _: object) -> None:
        if number == signal.SIGINT and number in asked:
            raise KeyboardInterrupt
        asked.append(number)

    numbers = _STOPS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, record) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    if asked:  # too late for the caller to notice
        signal.raise_signal(asked[0])


def leave_stops_to_parent(_: int) -> None:
    """For a loader's process, which a scheduler signals together with the one that it feeds."""
    for number in _STOPS:
        signal.signal(number, signal.SIG_IGN)

"""What each step leaves out, and why: counted in one place, and judged by its share.

A step calls `record` whether or not it left anything out. Within a `Ledger`, the counts of a whole
job are judged together. Outside one, a notable share is said once for the process.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Self, SupportsInt

from boxwright.console import note
from boxwright.errors import require


class Reason(NamedTuple):
    code: str
    what: str  # follows a count, as in "3 of 40 labels have no 3D box"
    fix: str
    notable: float = 0.0  # a greater share than this is said
    fatal: float = math.inf  # this share or more spoils the job
    spoils: tuple[str, ...] = ("lidar", "camera")  # whose training it then spoils
    as_share: bool = False  # for counts of a sample


class Omission(NamedTuple):
    reason: Reason
    left_out: int
    total: int
    examples: Sequence[str]

    @property
    def is_notable(self) -> bool:
        return self.left_out > self.reason.notable * self.total

    @property
    def is_fatal(self) -> bool:
        return self.is_notable and self.left_out >= self.reason.fatal * self.total

    @property
    def evidence(self) -> str:
        amount = f"{self.left_out:,} of {self.total:,}"
        if self.reason.as_share:
            amount = f"{self.left_out / self.total:.0%} of the"
        more = f" and {len(self.examples) - 5:,} more" if len(self.examples) > 5 else ""
        return f"{amount} {self.reason.what}: {', '.join(self.examples[:5])}{more}."

    def __str__(self) -> str:
        return f"{self.evidence} {self.reason.fix}"


class Ledger:
    """Collects what any thread records while it is the innermost one that is open."""

    def __init__(self) -> None:
        self._entries: dict[tuple[Reason, str], Omission] = {}

    def __enter__(self) -> Self:
        _open.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        _open.remove(self)

    def notable(self) -> list[Omission]:
        by_reason: dict[Reason, list[Omission]] = {}
        for (reason, _), entry in sorted(self._entries.items()):
            by_reason.setdefault(reason, []).append(entry)
        sums = (
            Omission(
                reason,
                sum(entry.left_out for entry in entries),
                sum(entry.total for entry in entries),
                list(dict.fromkeys(name for entry in entries for name in entry.examples)),
            )
            for reason, entries in by_reason.items()
        )
        return [omission for omission in sums if omission.is_notable]

    def settle(self, strict: bool = True) -> None:
        """Say what is notable, and with `strict`, raise for what spoils the job."""
        notable = self.notable()
        self._entries.clear()
        fatal = [omission for omission in notable if strict and omission.is_fatal]
        require(not fatal, "\n".join(map(str, fatal)))
        for omission in notable:
            note(str(omission))


_open: list[Ledger] = []
_said: set[Reason] = set()


def record(
    reason: Reason,
    source: object,
    left_out: SupportsInt,
    total: SupportsInt,
    names: Iterable[str] = (),
) -> None:
    """Of `total` things in `source`, so many were left out. A source that is read again counts
    once. `names` say what they were; without them, the source is the example.
    """
    examples = (sorted(set(names)) or [str(source)]) if int(left_out) else []
    omission = Omission(reason, int(left_out), int(total), examples)
    if _open:
        _open[-1]._entries[reason, str(source)] = omission
    elif omission.is_notable and reason not in _said:
        _said.add(reason)
        note(str(omission))


@contextmanager
def accounted(strict: bool = True) -> Iterator[None]:
    """A ledger that is settled if its block ends without an error."""
    with Ledger() as ledger:
        yield
    ledger.settle(strict)

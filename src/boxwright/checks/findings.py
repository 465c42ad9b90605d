"""What a check reports."""

from collections.abc import Sequence

from msgspec import Struct


class Finding(Struct, frozen=True):
    code: str
    evidence: str
    fix: str
    spoils: tuple[str, ...] = ()  # the sensors whose models would train badly: lidar, camera

    def __str__(self) -> str:
        kind = "fault" if self.spoils else "warning"
        return f"{kind} [{self.code}]: {self.evidence}\n  Fix: {self.fix}"


ALL = "lidar", "camera"


def some(names: Sequence[object], most: int = 3) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return "; ".join(map(str, names[:most])) + more

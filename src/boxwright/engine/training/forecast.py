"""How long the rest of a run will take."""

_WARM_UP = 2  # steps that compile, capture or fill caches
_ENOUGH = (10, 3), (1, 30)  # steps, and the seconds that they must have taken


class Forecast:
    """From the mean time of this process's steps, with the validations and checkpoints between."""

    def __init__(self, done: int, total: int) -> None:
        self._first, self._total = done + _WARM_UP, total
        self._began, self._pace = 0.0, 0.0

    def step(self, done: int, now: float) -> bool:
        """Count a finished step. True once, when there are first enough for a forecast."""
        if done <= self._first:
            self._began = now
            return False
        steps, seconds, is_new = done - self._first, now - self._began, not self._pace
        if any(steps >= least and seconds >= shortest for least, shortest in _ENOUGH):
            self._pace = seconds / steps
        return is_new and self._pace > 0 and done < self._total

    def rest(self, done: int) -> str:
        """Such as "4 min", or "" if it is not known or nothing is left."""
        seconds = self._pace * (self._total - done)
        for unit, size in ("days", 86_400), ("h", 3600):
            if seconds >= 2 * size:
                return f"{seconds / size:,.1f} {unit}"
        if seconds >= 120:
            return f"{seconds / 60:.0f} min"
        return f"{max(seconds, 1):.0f} s" if seconds else ""

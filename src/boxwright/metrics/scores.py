"""What every metric gives: its figures, and a table of them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self


class Table(NamedTuple):
    title: str
    heads: Sequence[str]
    rows: Sequence[tuple[str, Sequence[str]]]
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        title: str,
        heads: Sequence[str],
        rows: Mapping[str, Sequence[float | None]],
        digits: Sequence[int] | int,
    ) -> Self:
        """With a dash for NaN or None."""
        places = [digits] * len(heads) if isinstance(digits, int) else digits

        def cells(values: Sequence[float | None]) -> list[str]:
            pairs = zip(values, places, strict=True)
            return ["-" if v is None else f"{v:.{n}f}".replace("nan", "-") for v, n in pairs]

        return cls(title, heads, [(name, cells(values)) for name, values in rows.items()])

    def text(self, corner: str = "") -> str:
        """Columns as wide as they need to be."""
        lines = [[corner, *self.heads], *([name, *cells] for name, cells in self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
        )


class Scores(ABC):
    summary: dict[str, Any]  # every figure, as `eval --json` writes them

    @abstractmethod
    def headline(self) -> dict[str, float]:
        """The few figures that a run is judged by."""

    @abstractmethod
    def table(self) -> Table: ...

    def scalars(self) -> dict[str, float]:
        """The figures that training logs."""
        return self.headline()

    def headline_text(self) -> str:
        return "   ".join(f"{name} {value:.4f}" for name, value in self.headline().items())

    def text(self) -> str:
        table = self.table()
        return "\n\n".join([table.text(), *table.notes])

"""Intensity scales: what values show of theirs, and what brings them to a model's."""

from typing import NamedTuple, Self

import numpy as np

from boxwright.errors import InputError
from boxwright.geometry import Array

_UNIT, _BYTE = 1.5, 256  # the most that a scale of 1, and one of 255, reaches
_CLEARLY_MORE = 8  # than a scale of 1


class MixedScalesError(InputError):
    """A dataset's scans have more than one scale."""


class Intensities(NamedTuple):
    """What the values of a dataset, or of one scan, show. Reflectors may lie far above the rest."""

    bulk: float = 0.0  # the greatest size but for a tenth of them
    top: float = 0.0  # but for a thousandth
    fractional: bool = False
    signed: bool = False
    constant: bool = False

    @classmethod
    def of(cls, values: Array) -> Self:
        if not len(values := np.sort(values[np.isfinite(values)])):
            return cls()
        sizes = np.sort(abs(values)) if values[0] < 0 else values
        bulk, top = (float(sizes[int(share * (len(sizes) - 1))]) for share in (0.9, 0.999))
        constant = len(values) > 100 and bool(values[0] == values[-1])
        return cls(
            bulk, top, bool((sizes % 1).any()), bool(values[len(values) // 50] < 0), constant
        )

    @property
    def scale(self) -> float:
        """The brightest return's value: 1, 255 or a wider range of bits. 0 if they show none."""
        if self.constant or not self.top:
            return 0.0
        if self.are_shares or self.top <= _UNIT:
            return 1.0
        return 255.0 if self.top <= _BYTE else 2.0 ** np.ceil(np.log2(self.top)).item() - 1

    @property
    def are_shares(self) -> bool:
        return self.fractional and self.bulk <= _UNIT

    @property
    def are_bytes(self) -> bool:
        beyond_shares = self.bulk > _CLEARLY_MORE or not self.fractional
        return self.top <= _BYTE and beyond_shares and not self.signed

    @property
    def are_telling(self) -> bool:
        """A dark scan's few whole numbers could be on any scale."""
        return self.fractional or self.top > 2

    def contradict(self, other: "Intensities") -> bool:
        pairs = (self, other), (other, self)
        return any(a.are_shares and b.bulk > _CLEARLY_MORE for a, b in pairs)

    def gain(self, wanted: float, source: object) -> float:
        """What brings them to a model's scale. They stay as they are if they fit it."""
        if not wanted or not self.top:
            return 1.0
        if self.are_shares:
            if wanted <= 2 or self.top <= _UNIT:
                return wanted if wanted > 2 else 1.0
        elif self.top <= 2 * wanted:
            if self.top > min(_BYTE, wanted / 16) or wanted <= _BYTE:
                return 1.0
        elif wanted <= _UNIT and self.are_bytes:
            return wanted / 255
        raise InputError(
            f"{source}: has intensities mostly within {self.bulk:.3g} and up to {self.top:.3g}, "
            f"but the model's go up to {wanted:g}. Give the value of the sensor's brightest return "
            "as intensity_scale, in a dataset.toml beside the scans or in the bw.Frame"
        )

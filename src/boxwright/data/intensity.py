"""Intensity scales: what values show of theirs, and what brings them to a model's."""

from typing import NamedTuple, Self

import numpy as np

from boxwright.errors import InputError
from boxwright.geometry import Array

_UNIT, _BYTE = 1.5, 256  # the greatest tops of a scale of 1, and of 255
_CLEARLY_MORE = 16  # than a scale of 1


class MixedScalesError(InputError):
    """A dataset's scans have more than one scale."""


class Intensities(NamedTuple):
    """What the values of a dataset, or of one scan, show."""

    top: float  # the greatest size but for a thousandth of them
    fractional: bool

    @classmethod
    def of(cls, values: Array) -> Self:
        sizes = abs(values[np.isfinite(values)])
        if not len(sizes):
            return cls(0.0, False)
        place = int(0.999 * (len(sizes) - 1))
        return cls(float(np.partition(sizes, place)[place]), bool((sizes % 1).any()))

    @property
    def scale(self) -> float:
        """The brightest return's value: 1, 255 or a wider range of bits. 0 if all are 0."""
        if self.top <= _BYTE:
            return 0.0 if not self.top else 1.0 if self.top <= _UNIT else 255.0
        return 2.0 ** np.ceil(np.log2(self.top)).item() - 1

    @property
    def are_shares(self) -> bool:
        return self.fractional and self.top <= _UNIT

    @property
    def are_bytes(self) -> bool:
        return self.top <= _BYTE and (self.top > _CLEARLY_MORE or not self.fractional)

    @property
    def are_telling(self) -> bool:
        """A dark scan's few whole numbers could be on any scale."""
        return self.fractional or self.top > 2

    def contradict(self, other: "Intensities") -> bool:
        pairs = (self, other), (other, self)
        return any(a.are_shares and b.top > _CLEARLY_MORE for a, b in pairs)

    def gain(self, wanted: float, source: object) -> float:
        """What brings them to a model's scale. They stay as they are if they fit it."""
        if not wanted or not self.top:
            return 1.0
        if self.top <= 2 * wanted:
            if self.are_shares and wanted > 2:
                return wanted
            if self.top > min(_BYTE, wanted / 16) or wanted <= _BYTE:
                return 1.0
        elif wanted <= _UNIT and self.are_bytes:
            return wanted / 255
        raise InputError(
            f"{source}: has intensities up to {self.top:g}, but the model's go up to {wanted:g}. "
            "Give the value of the sensor's brightest return as intensity_scale, in a dataset.toml "
            "beside the scans or in the bw.Frame"
        )

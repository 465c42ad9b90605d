"""What CenterPoint needs of a bird's-eye encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import msgspec
import torch
from torch import Tensor, nn

from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.ops.cell_maps import CellMap
from boxwright.settings import Settings


class Capacity(NamedTuple):
    """A fixed number of rows for each level of voxels. Too few is an error, unless `fits` is given:
    that scalar is then set to whether they sufficed, and if not the results are void.
    """

    rows: Sequence[int]
    fits: Tensor | None = None

    def check(self, sizes: Sequence[Tensor]) -> None:
        fits = torch.stack([size <= n for size, n in zip(sizes, self.rows, strict=True)]).all()
        if self.fits is None:
            torch._assert_async(fits, "there are more active sites than rows for them")
        else:
            self.fits.copy_(fits)


class BevEncoder(nn.Module, ABC):
    """Points -> a map of `out_channels` whose cells are `stride` pillars wide."""

    settings_type: ClassVar[type[Settings]] = Settings  # of `model.encoder_settings`
    stride: ClassVar[int] = 1
    why_not_exported: ClassVar[str] = ""
    out_channels: int

    def __init__(self, point_fields: int, config: CenterPointConfig) -> None:
        super().__init__()
        self.config = config
        self.settings: Any = msgspec.convert(config.encoder_settings, self.settings_type)

    @abstractmethod
    def forward(
        self, points: Tensor, dtype: torch.dtype, capacity: Capacity | None
    ) -> tuple[Tensor, Tensor]:
        """(B, N, F) float32, padded with NaN -> the map (B, C, rows, columns) in `dtype`, and which
        frames have a point in range. Rows go along y.
        """

    def occupied(self, points: Tensor, capacity: Capacity | None) -> tuple[CellMap, Tensor] | None:
        """On a CPU, `forward` in float32 with no rows for empty cells, if it can do without."""
        return None

    @staticmethod
    def rows_needed(points: Tensor, config: CenterPointConfig) -> list[int]:
        """The least `capacity` for these points, if its tables grow with them. It may wait."""
        return []

"""What a detector returns."""

from typing import NamedTuple

from torch import Tensor


class Detections(NamedTuple):
    """A fixed number of rows for each frame, in no set order. Label -1 marks an unused row."""

    boxes: Tensor  # (B, K, 7), or (B, K, 9) with vx and vy; camera boxes for SMOKE
    scores: Tensor  # (B, K)
    labels: Tensor  # (B, K)

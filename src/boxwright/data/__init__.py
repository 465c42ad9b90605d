"""Frames and datasets, whatever their layout; reading files; augmentation; the simulator."""

from boxwright.data.dataset import Dataset
from boxwright.data.frame import Frame

__all__ = ["Dataset", "Frame"]

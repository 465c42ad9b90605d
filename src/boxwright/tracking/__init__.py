"""Following detections from frame to frame, without PyTorch."""

from boxwright.tracking.tracker import GATES, Gate, Tracker

__all__ = ["GATES", "Gate", "Tracker"]

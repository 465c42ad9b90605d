"""Finding what is wrong with a dataset before it is trained on. Nothing here needs PyTorch."""

from boxwright.checks.findings import Finding
from boxwright.checks.survey import Survey, check

__all__ = ["Finding", "Survey", "check"]

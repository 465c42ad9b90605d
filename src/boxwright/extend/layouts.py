"""For a layout of one's own. It does not import PyTorch."""

from boxwright.data import Dataset
from boxwright.data.dataset import Moment
from boxwright.data.io.scans import Scans
from boxwright.data.listing import Renaming
from boxwright.layouts import Layout
from boxwright.layouts.results import PlainResults, ResultFormat, Results, result_files
from boxwright.metrics.matching import Comparison
from boxwright.metrics.scores import Scores, Table

__all__ = [
    "Comparison",
    "Dataset",
    "Layout",
    "Moment",
    "PlainResults",
    "Renaming",
    "ResultFormat",
    "Results",
    "Scans",
    "Scores",
    "Table",
    "result_files",
]

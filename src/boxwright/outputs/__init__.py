"""What commands write: replaced whole or not at all, and only where a record allows it."""

from boxwright.outputs.records import Origin, recorded
from boxwright.outputs.writing import Output

__all__ = ["Origin", "Output", "recorded"]

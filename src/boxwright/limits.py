"""The most that an input may hold. All are far above real use."""

from boxwright.errors import require

POINTS = 20_000_000  # in a scan
POINT_VALUES = 4096
SCAN_BYTES = 2**30
PIXELS = 2**26  # in an image
BOXES = 100_000  # in a label or result file
LINES = 5_000_000  # in any other text
LABELS = 10_000  # in a frame that is trained on
TEXT_BYTES = 2**26  # of labels, calibration, a split or a recipe
JSON_BYTES = 2**33  # of a table or a submission
SAMPLES = 200_000_000  # in a run: epochs × frames


def require_within(name: object, count: int, most: int, things: str) -> None:
    require(count <= most, f"{name}: has {count:,} {things}; the limit is {most:,}")

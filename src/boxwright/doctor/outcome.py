from typing import NamedTuple


class Outcome(NamedTuple):
    text: str
    failed: bool = False

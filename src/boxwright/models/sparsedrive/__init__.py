"""SparseDrive's detector and tracker. The parts named here also work in other DETR-style models.

They load on first use, so that reading a recipe does not import PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from boxwright.models.sparsedrive.aggregation import DeformableAggregation
    from boxwright.models.sparsedrive.anchors import decode, encode
    from boxwright.models.sparsedrive.config import LossConfig
    from boxwright.models.sparsedrive.loss import SetLoss
    from boxwright.models.sparsedrive.matcher import Matcher

__all__ = ["DeformableAggregation", "LossConfig", "Matcher", "SetLoss", "decode", "encode"]

_HOMES = ("aggregation", "config", "matcher", "loss", "anchors", "anchors")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[__all__.index(name)]}"), name)

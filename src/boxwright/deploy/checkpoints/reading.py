"""The tensors of a PyTorch checkpoint, without calling anything that its pickle names."""

import pickle
import tarfile
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import torch
from safetensors.torch import load_file
from torch import Tensor

from boxwright.errors import InputError, require


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]
    meta: dict[str, str]  # the text that OpenMMLab's runners add, such as their config


class _Inert:
    """Stands in for any other class or function, and ignores whatever is done to it."""

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls)

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    __init__ = __call__ = __setstate__ = __setitem__ = append = extend = add = _ignore


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # Each is made afresh, since a pickle can also set attributes on what it is given.
        if (module, name) == ("collections", "OrderedDict"):
            return lambda *items: OrderedDict(*items)
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda *view: torch._utils._rebuild_tensor(*view[:4])
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        return type("Inert", (_Inert,), {})


_PICKLE = SimpleNamespace(
    __name__="pickle", Unpickler=_Unpickler, load=lambda *a, **k: _Unpickler(*a, **k).load()
)


def read_checkpoint(path: Path) -> Checkpoint:
    require(path.is_file(), f"{path}: no such checkpoint")
    try:
        stored = load_file(path) if path.suffix == ".safetensors" else _unpickled(path)
    except (InputError, OSError):
        raise
    except Exception as error:  # a damaged pickle can raise almost anything
        reason = str(error).partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise InputError(f"{path}: not a PyTorch checkpoint, or cut off ({reason:.200})") from None
    stored = stored if isinstance(stored, dict) else {}
    tensors = next((stored[k] for k in ("state_dict", "model_state") if k in stored), stored)
    require(
        isinstance(tensors, dict) and any(type(value) is Tensor for value in dict.values(tensors)),
        f"{path}: holds no weights under state_dict or model_state",
    )
    meta = stored["meta"] if "meta" in stored and type(stored["meta"]) is dict else {}
    return Checkpoint(
        {str(k).removeprefix("module."): v for k, v in dict.items(tensors) if type(v) is Tensor},
        {key: value for key, value in meta.items() if isinstance(value, str)},
    )


def _unpickled(path: Path) -> object:
    # `torch.load` would run the code in a TorchScript archive, and unpack a tar file.
    with path.open("rb") as file:
        zipped = file.read(4) == b"PK\x03\x04"
    if zipped:
        with zipfile.ZipFile(path) as archive:
            scripted = any(name.endswith("constants.pkl") for name in archive.namelist())
        require(not scripted, f"{path}: is a TorchScript program, not a checkpoint")
    require(zipped or not tarfile.is_tarfile(path), f"{path}: is an archive; unpack it first")
    with path.open("rb") as file:
        return torch.load(file, "cpu", _PICKLE, weights_only=False)

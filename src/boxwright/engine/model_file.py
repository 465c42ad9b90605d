"""Model files and checkpoints: tensors and a JSON header in one `.safetensors` file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from boxwright.engine.detector import Detector
from boxwright.engine.methods import Model, detector_for, empty_model
from boxwright.engine.recipe import Precision, Recipe
from boxwright.engine.run_folder import RunFolder
from boxwright.errors import InputError, require
from boxwright.files import replacing

FORMAT = 2  # which adds keys whose defaults do what format 1 did
_OPTIMISER = "optimiser."


class _Versioned(msgspec.Struct, frozen=True):
    format: int


class Header(_Versioned, frozen=True):
    recipe: Recipe
    classes: tuple[str, ...]
    point_fields: tuple[str, ...]
    seed: int
    frames: str  # a digest of the training frames' ids and labels
    first_stage: str = ""  # a digest of the model file that a second stage was trained on


def write_model(
    path: Path, header: Header, model: Model, optimiser: Mapping[str, Tensor] | None = None
) -> None:
    """Write atomically. A checkpoint is a model file that also holds the optimiser's state."""
    tensors = model.state_dict() | {_OPTIMISER + k: v for k, v in (optimiser or {}).items()}
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        scratch.write_bytes(save(copies, {"boxwright": msgspec.json.encode(header).decode()}))


def read_model(path: Path) -> tuple[Header, Model, dict[str, Tensor]]:
    """The header, the model on the CPU, and the optimiser's state if the file is a checkpoint."""
    require(path.is_file(), f"{path}: no such model file")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("boxwright")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        require(text, f"{path}: a safetensors file, but not a Boxwright model")
        version = msgspec.json.decode(text or "", type=_Versioned).format
        require(
            version <= FORMAT,
            f"{path}: has format {version}, but this Boxwright reads up to {FORMAT}; upgrade it",
        )
        header = msgspec.json.decode(text or "", type=Header)
    except (SafetensorError, msgspec.DecodeError) as error:
        raise InputError(f"{path}: not a model file, or cut off ({error})") from None
    extra = [name for name in tensors if name.startswith(_OPTIMISER)]
    optimiser = {name.removeprefix(_OPTIMISER): tensors.pop(name) for name in extra}
    model = empty_model(header.recipe, header.point_fields)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{path}: the tensors do not fit its recipe. {error}") from None
    return header, model, optimiser


def load(
    path: str | PathLike[str],
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    flip: bool = False,
) -> Detector:
    """Open a model file, or the model of a finished run's folder. No pickled code is run.

    With `flip`, CenterPoint also looks at each scan mirrored, and averages what it sees.
    """
    header, model, _ = read_model(model_path(path))
    return detector_for(model, header.recipe, header.point_fields, device, precision, flip)


def model_path(path: str | PathLike[str]) -> Path:
    file = Path(path).expanduser()
    return RunFolder(file).model if file.is_dir() else file

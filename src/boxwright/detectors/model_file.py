"""Model files and checkpoints: tensors and a JSON header in one `.safetensors` file."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from boxwright.engine.inference.detector import Detector
from boxwright.engine.devices import named_device, pick_device
from boxwright.engine.header import Header, read_header
from boxwright.engine.methods import Model, detector_for, empty_model
from boxwright.engine.inference.network import Exported
from boxwright.engine.recipe import Precision
from boxwright.engine.training.run_folder import RunFolder
from boxwright.engine.inference.runtimes import ENGINE_SUFFIXES, engine_header, engine_network, onnx_network
from boxwright.errors import InputError, require
from boxwright.files import read_text, replacing

_OPTIMISER = "optimiser."


def write_model(
    path: Path,
    header: Header,
    model: Model,
    optimiser: Mapping[str, Tensor] | None = None,
    backup: Path | None = None,
) -> None:
    """Write atomically. A checkpoint is a model file that also holds the optimiser's state."""
    tensors = model.state_dict() | {_OPTIMISER + k: v for k, v in (optimiser or {}).items()}
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path, backup) as scratch:
        scratch.write_bytes(save(copies, {"boxwright": msgspec.json.encode(header).decode()}))


def read_model(path: Path) -> tuple[Header, Model, dict[str, Tensor]]:
    """The header, the model on the CPU, and the optimiser's state if the file is a checkpoint."""
    require(path.is_file(), f"{path}: no such model file")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("boxwright")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        is_foreign = path.suffix in (".pth", ".pt")
        hint = "; `boxwright import` reads other toolkits'" if is_foreign else ""
        raise InputError(f"{path}: not a model file, or cut off ({error}){hint}") from None
    header = read_header(path, text)
    extra = [name for name in tensors if name.startswith(_OPTIMISER)]
    optimiser = {name.removeprefix(_OPTIMISER): tensors.pop(name) for name in extra}
    with torch.random.fork_rng(devices=[]):  # which starting weights are drawn from
        model = empty_model(header.recipe, header.point_fields)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(f"{path}: the tensors do not fit its recipe. {error}") from None
    return header, model, optimiser


def _read_exported(path: Path, device: str | torch.device | None) -> tuple[Header, Exported]:
    require(path.is_file(), f"{path}: no such model file")
    if path.suffix == ".onnx":
        text, network = onnx_network(path.read_bytes(), path, pick_device(device))
        return read_header(path, text), network
    beside = engine_header(path)
    require(beside.is_file(), f"{path}: needs {beside.name}, which was exported with it")
    header = read_header(beside, read_text(beside))
    return header, engine_network(path.read_bytes(), path, named_device(device or "cuda"))


def load(
    path: str | PathLike[str],
    device: str | torch.device | None = None,
    precision: Precision = "auto",
    flip: bool = False,
) -> Detector:
    """Open a model file, a finished run's folder, or an exported model. No pickled code is run.

    With `flip`, CenterPoint also looks at each scan mirrored, and averages what it sees.
    """
    require(isinstance(path, str | PathLike), f"a model is given by its path, not {path!r:.60}")
    file = model_path(path)
    exported = file.suffix in (".onnx", *ENGINE_SUFFIXES)
    header, model = _read_exported(file, device) if exported else read_model(file)[:2]
    return detector_for(model, header, device, precision, flip)


def model_path(path: str | PathLike[str]) -> Path:
    file = Path(path).expanduser()
    return RunFolder(file).model if file.is_dir() else file

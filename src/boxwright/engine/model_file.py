"""Model files and checkpoints: tensors and a JSON header in one `.safetensors` file."""

from collections.abc import Mapping
from pathlib import Path

import msgspec
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from boxwright.engine.header import Header
from boxwright.errors import InputError, require
from boxwright.files import replacing

type State = dict[str, Tensor]

_OPTIMISER = "optimiser."


def write_model(
    path: Path,
    header: Header,
    model: nn.Module,
    optimiser: Mapping[str, Tensor] | None = None,
    backup: Path | None = None,
) -> None:
    """Write atomically. A checkpoint is a model file that also holds the optimiser's state."""
    tensors = model.state_dict() | {_OPTIMISER + k: v for k, v in (optimiser or {}).items()}
    copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
    with replacing(path, backup) as scratch:
        scratch.write_bytes(save(copies, {"boxwright": msgspec.json.encode(header).decode()}))


def read_tensors(path: Path) -> tuple[str | None, State, State]:
    """The header's text, the weights, and the optimiser's state if the file is a checkpoint."""
    require(path.is_file(), f"{path}: no such model file")
    try:
        with safe_open(path, "pt") as file:
            text = (file.metadata() or {}).get("boxwright")
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        is_foreign = path.suffix in (".pth", ".pt")
        hint = "; `boxwright import` reads other toolkits'" if is_foreign else ""
        raise InputError(f"{path}: not a model file, or cut off ({error}){hint}") from None
    extra = [name for name in tensors if name.startswith(_OPTIMISER)]
    optimiser = {name.removeprefix(_OPTIMISER): tensors.pop(name) for name in extra}
    return text, tensors, optimiser

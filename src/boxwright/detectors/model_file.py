"""Opening a model file, a checkpoint or an exported model, as the detector that it names."""

from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from boxwright.detectors.kinds import method_for
from boxwright.detectors.recipes import recipe_from
from boxwright.engine.devices import named_device, pick_device
from boxwright.engine.header import FORMAT, Header
from boxwright.engine.inference.detector import Detector, RunOptions
from boxwright.engine.inference.levelling import Mounting
from boxwright.engine.inference.network import Exported
from boxwright.engine.inference.runtimes import (
    ENGINE_SUFFIXES,
    engine_header,
    engine_network,
    onnx_network,
)
from boxwright.engine.model_file import State, read_tensors
from boxwright.engine.recipe import Precision, Recipe
from boxwright.engine.training.run_folder import RunFolder
from boxwright.errors import InputError, require, require_format
from boxwright.files import as_path, read_text


class _Outline(msgspec.Struct):
    """What is read of a header before its detector is known."""

    format: int
    recipe: Any = None
    packages: tuple[str, ...] = ()


def read_header(path: Path, text: str | None) -> Header:
    require(text, f"{path}: is readable, but not a Boxwright model")
    try:
        outline = msgspec.json.decode(text or "", type=_Outline)
        require_format(path, outline.format, FORMAT)
        recipe = _recipe(path, outline)
        header = msgspec.convert(msgspec.json.decode(text or "") | {"recipe": recipe}, Header)
        is_plane = len(header.ground) == 4 and header.ground[2] > 0
        require(is_plane or not header.ground, f"{path}: its header is damaged (the ground)")
        return header
    except msgspec.DecodeError as error:
        raise InputError(f"{path}: its header is damaged ({error})") from None


def _recipe(path: Path, outline: _Outline) -> Recipe[Any]:
    try:
        require(isinstance(outline.recipe, dict), "it has no recipe")
        return recipe_from(outline.recipe)
    except InputError as error:
        if outline.packages:
            needs = " and ".join(outline.packages)
            raise InputError(f"{path}: was made with {needs}, but {error}") from None
        raise InputError(f"{path}: its header is damaged ({error})") from None


def read_model(path: Path) -> tuple[Header, nn.Module, State]:
    """The header, the model on the CPU, and the optimiser's state if the file is a checkpoint."""
    text, tensors, optimiser = read_tensors(path)
    header = read_header(path, text)
    with torch.random.fork_rng(devices=[]):  # which starting weights are drawn from
        model = method_for(header.recipe, header.point_fields).build()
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
    ground: Mounting = "auto",
) -> Detector:
    """Open a model file, a finished run's folder, or an exported model. No pickled code is run.

    With `flip`, CenterPoint also looks at each scan mirrored, and averages what it sees. `ground`
    is where it lies in the scans: its z, a plane's four coefficients, or "none" not to level them.
    """
    file = model_path(path)
    exported = file.suffix in (".onnx", *ENGINE_SUFFIXES)
    header, model = _read_exported(file, device) if exported else read_model(file)[:2]
    return detector_for(model, header, device, precision, flip, ground)


def detector_for(
    model: nn.Module | Exported,
    header: Header,
    device: str | torch.device | None,
    precision: Precision = "auto",
    flip: bool = False,
    ground: Mounting = "auto",
) -> Detector:
    options = RunOptions(device, precision, flip, header.intensity_scale, header.ground, ground)
    detector = method_for(header.recipe, header.point_fields).detector(model, options)
    detector.header = header
    return detector


def model_path(path: str | PathLike[str]) -> Path:
    file = as_path(path, "a model")
    return RunFolder(file).model if file.is_dir() else file

"""Saving an unfinished run, and finding it again."""

import zlib
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from boxwright.console import note
from boxwright.engine.header import Header
from boxwright.engine.model_file import State, write_model
from boxwright.engine.training.run_folder import RunFolder
from boxwright.errors import InputError, NewerFormatError, require

type Reader = Callable[[Path], tuple[Header, nn.Module, State]]


def save(run: RunFolder, header: Header, model: nn.Module, state: State) -> bool:
    """False, with a note, if it could not be written. The earlier checkpoint then stays."""
    checksum = torch.tensor(_checksum(model.state_dict() | state))
    try:
        run.previous.unlink(missing_ok=True)  # first, so that a nearly full disk has room
        write_model(run.checkpoint, header, model, state | {"checksum": checksum}, run.previous)
    except OSError as error:
        note(
            f"{run.checkpoint}: step {state['steps']} could not be saved ({error.strerror}). "
            "Until one can be, an interruption goes back to the last checkpoint."
        )
        return False
    return True


def find(
    run: RunFolder, header: Header, force: bool, read_model: Reader
) -> tuple[nn.Module, State] | None:
    """The model and its state, if the folder holds this same run unfinished."""
    if not run.unfinished:
        return None
    try:
        saved, model, state = _latest(run, read_model)
        changed = header.differences(saved)
        require(not changed, f"{run.path}: holds an unfinished run that differs in its {changed}")
    except InputError as error:
        require(force, f"{error}. Use another --out, or --force to start again.")
        return None
    note(f"Continuing {run.path} from step {state['steps']}.")
    before, now = (own.recipe.train for own in (saved, header))
    if before.passes(now.process_batch) != now.passes(now.process_batch):
        note(
            f"train.micro_batch was {before.micro_batch} and is now {now.micro_batch}, so batch "
            "norms see another number of frames at a time."
        )
    return model, state


def _latest(run: RunFolder, read_model: Reader) -> tuple[Header, nn.Module, State]:
    try:
        return _read(run.checkpoint, read_model)
    except InputError as error:
        if isinstance(error, NewerFormatError) or not run.previous.exists():
            raise
        earlier = _read(run.previous, read_model)
        note(f"{error}. Going back to the checkpoint before it.")
        run.previous.replace(run.checkpoint)
        return earlier


def _read(path: Path, read_model: Reader) -> tuple[Header, nn.Module, State]:
    header, model, state = read_model(path)
    stated = state.pop("checksum", None)  # format 1 has none
    whole = stated == _checksum(model.state_dict() | state) or header.format == 1
    require(whole and "steps" in state, f"{path}: is damaged; its values do not fit its checksum")
    return header, model, state


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].cpu().contiguous().numpy().data, total)
    return total

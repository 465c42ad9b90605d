"""The files of a training run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from boxwright.errors import InputError, require
from boxwright.outputs import Output


class RunFolder:
    """A run is finished once it has a model and no checkpoint."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.previous = path / "checkpoint-previous.safetensors"
        self.recipe = path / "run-recipe.toml"
        self.report = path / "report.html"
        self.logs = path / "tensorboard"

    @property
    def unfinished(self) -> bool:
        return self.checkpoint.exists() or self.previous.exists()

    @property
    def finished(self) -> bool:
        return self.model.exists() and not self.unfinished

    def require_unfinished(self, force: bool) -> None:
        require(
            force or not self.finished,
            f"{self.path}: holds a finished run. Use another --out, or --force to replace it.",
        )

    def report_output(self, force: bool) -> Output:
        return Output.of(self.report, "train", "training report", force)

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keep other processes out of the folder, and clear what a killed one left half written."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"{self.path}: another process is training in this folder") from None
        with lock:
            for scratch in self.path.glob(".*.safetensors.*.partial"):
                scratch.unlink()
            yield

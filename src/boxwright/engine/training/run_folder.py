"""The files of a training run."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from boxwright.errors import InputError, require
from boxwright.outputs import Output

if TYPE_CHECKING:
    from boxwright.engine.recipe import Recipe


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

    def require_own_files(self, recipe: "Recipe", force: bool) -> None:
        """That the report and the recipe will take the place of no file of the user's."""
        self.report_output(force)
        if not self._holds(recipe):
            Output.of(self.recipe, "train", "recipe", force)

    def report_output(self, force: bool) -> Output:
        return Output.of(self.report, "train", "training report", force)

    def write_recipe(self, recipe: "Recipe") -> None:
        if not self._holds(recipe, exactly=True):
            Output.of(self.recipe, "train", "recipe", force=True).write([recipe.toml()])

    def _holds(self, recipe: "Recipe", exactly: bool = False) -> bool:
        """A file that says the same may be the one that was given, with the user's comments."""
        from boxwright.engine.header import as_continued
        from boxwright.engine.recipe import load_recipe

        try:
            held = load_recipe(self.recipe)
        except InputError:
            return False
        return (
            held == recipe
            if exactly or not self.unfinished
            else as_continued(held) == as_continued(recipe)
        )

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

"""Finding a dataset's tables, and the members of its splits."""

from collections.abc import Sequence
from pathlib import Path

from boxwright.errors import InputError
from boxwright.files import read_json, read_lines, spelt, uncommented
from boxwright.layouts.nuscenes.official import SPLITS

_TELLING = ("sample", "sample_data", "sample_annotation", "scene")


def _holds_tables(folder: Path) -> bool:
    return sum((folder / f"{name}.json").is_file() for name in _TELLING) > 1


def table_folders(root: Path) -> list[Path]:
    """The folders of tables at the least depth, from `root` itself to two levels down."""
    level = [root] if root.is_dir() else []
    for depth in range(3):
        if found := list(filter(_holds_tables, level)):
            return found
        level = [f for parent in level if depth < 2 for f in sorted(parent.glob("[!.]*/"))]
    return []


def pick_version(folders: Sequence[Path], split: str | None) -> Path:
    """The one that holds this split, where several of nuScenes' versions share a root."""
    if len(folders) == 1:
        return folders[0]
    official = {"test": ["test"], "mini_train": ["mini"], "mini_val": ["mini"]}.get(split or "", [])
    for version in *official, "trainval", "mini":
        if len(named := [folder for folder in folders if folder.name.endswith(version)]) == 1:
            return named[0]
    names = ", ".join(map(str, folders))
    raise InputError(f"there are several sets of tables ({names}); give the folder of one")


class Splits:
    """A split is a list of scene names or sample tokens."""

    def __init__(self, tables: Path, homes: Sequence[Path], scenes: Sequence[str]) -> None:
        self.file = tables / "splits.json"
        self._homes = homes
        self._scenes = set(scenes)
        mini = {*SPLITS["mini_train"], *SPLITS["mini_val"]}
        self._mini = tables.name.endswith("mini") and self._scenes <= mini

    def official_name(self, split: str) -> str:
        """In the mini version, `train` and `val` stand for its own two splits."""
        alias = self._mini and split in ("train", "val") and not self._own(split)
        return f"mini_{split}" if alias else split

    def members(self, split: str) -> tuple[str, Sequence[str]] | None:
        """Where the split is defined and what it lists, or None if nothing here defines it."""
        if own := self._own(split):
            return own
        if split == "train" and self._own("val"):
            return None  # the official list could overlap it
        official = [
            name for name in SPLITS.get(self.official_name(split), ()) if name in self._scenes
        ]
        return ("the official split", official) if official else None

    def _own(self, split: str) -> tuple[str, Sequence[str]] | None:
        if self.file.is_file() and split in (lists := read_json(self.file, dict[str, list[str]])):
            return str(self.file), lists[split]
        for home in self._homes:
            for path in map(spelt, (home / f"{split}.txt", home / f"ImageSets/{split}.txt")):
                if path.is_file():
                    lines = (uncommented(text).strip() for _, text in read_lines(path))
                    return str(path), list(filter(None, lines))
        return None

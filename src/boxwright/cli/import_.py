from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Force
from boxwright.errors import require


def import_(
    checkpoint: Annotated[Path, Argument(metavar="CHECKPOINT", help="Another toolkit's weights.")],
    out: Annotated[Path, Option(help="The model file to write, such as model.safetensors.")],
    recipe: Annotated[
        str | None, Option(help="A built-in name or a TOML file. Default: the published one.")
    ] = None,
    force: Force = False,
) -> None:
    """Convert a checkpoint of OpenPCDet, mmdetection3d, SparseDrive or Sparse4D."""
    require(out.suffix == ".safetensors", f"{out}: a model file's name ends in .safetensors")
    require(force or not out.exists(), f"{out}: exists. Use another --out, or --force.")

    from boxwright.deploy.checkpoints.convert import import_checkpoint

    print(f"Imported {import_checkpoint(checkpoint, out, recipe)} to {out}")

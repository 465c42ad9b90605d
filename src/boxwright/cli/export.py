from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from boxwright.cli.options import Force, Model
from boxwright.errors import optional, require


def export(
    model: Model,
    out: Annotated[Path, Option(help="A .onnx file, a .engine file, or a folder for Autoware.")],
    int8: Annotated[
        Path | None, Option(metavar="DATA", help="Quantise, calibrating on this dataset.")
    ] = None,
    target: Annotated[Literal["onnx", "tensorrt", "autoware"], Option()] = "onnx",
    cameras: Annotated[int, Option(min=1, max=32, help="SparseDrive: the most it will take.")] = 6,
    lidar_height: Annotated[
        float,
        Option(min=-50, max=50, help="Autoware: the training sensor's z in the node's frame."),
    ] = 0.0,
    force: Force = False,
) -> None:
    """Write a model for ONNX Runtime, TensorRT or Autoware, and check it."""
    from boxwright.engine.inference.runtimes import ENGINE_SUFFIXES

    for package in "onnx", "onnxruntime", "onnxscript":
        optional(package, "export")
    if target == "autoware":
        from boxwright.deploy.autoware import export_autoware

        require(not int8, "Autoware's node builds FP16 or FP32 engines, so it has no --int8")
        print(export_autoware(model, out, lidar_height, force))
        return

    from boxwright.deploy.export import export as write
    from boxwright.engine.devices import named_device
    from boxwright.engine.memory import explaining_memory
    from boxwright.omissions import accounted

    suffixes = (".onnx", *ENGINE_SUFFIXES) if target == "tensorrt" else (".onnx",)
    require(out.suffix in suffixes, f"{out}: the name must end in {' or '.join(suffixes)}")
    require(force or not out.exists(), f"{out}: exists. Use another --out, or --force.")
    require(not lidar_height, "--lidar-height is only for --target autoware")
    with accounted(strict=False), explaining_memory(named_device("cpu"), "Stop other programs."):
        print(write(model, out, target, int8, cameras))

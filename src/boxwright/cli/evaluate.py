from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Data, Force, Split


def evaluate(
    data: Data,
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="A folder of results.")],
    split: Split = None,
    json: Annotated[Path | None, Option(help="Also write the scores to this file.")] = None,
    force: Force = False,
) -> None:
    """Score predictions by the dataset's official metric."""
    import msgspec

    from boxwright.data import open_dataset
    from boxwright.data.kitti.results import read_result_folder
    from boxwright.errors import require
    from boxwright.metrics import kitti
    from boxwright.report.tables import kitti_table

    require(
        not json
        or force
        or json.suffix == ".json"
        or not json.is_file()
        or not json.stat().st_size,
        f"{json}: exists and is not a .json file. Use another --json, or --force to replace it.",
    )
    dataset = open_dataset(data, split)
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    labels = [dataset.labels(index) for index in range(len(dataset))]
    scores = kitti.evaluate(labels, read_result_folder(dataset, predictions))
    print(f"Split {dataset.split}, {len(dataset)} frames\n{kitti_table(scores)}")
    if json:
        json.parent.mkdir(parents=True, exist_ok=True)
        json.write_bytes(msgspec.json.format(msgspec.json.encode(scores.ap)) + b"\n")

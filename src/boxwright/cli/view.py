from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from boxwright.cli.options import Data, Force, Partial
from boxwright.errors import require


def view(
    data: Data,
    predictions: Annotated[
        Path | None, Argument(metavar="[PREDICTIONS]", help="What `predict` or `track` wrote.")
    ] = None,
    out: Annotated[Path | None, Option(help="Write an HTML report instead.")] = None,
    split: Annotated[
        str | None, Option(help="Default: val with predictions, and every frame without.")
    ] = None,
    partial: Partial = False,
    port: Annotated[int, Option(min=1, max=65535, help="Or the next that is free.")] = 8080,
    force: Force = False,
) -> None:
    """Look at scans, labels and predictions in 3D in a browser, or write a report."""
    from boxwright.data.provenance import traced, trained_frames
    from boxwright.layouts import open_dataset, open_everything, read_results
    from boxwright.omissions import accounted
    from boxwright.outputs import Output

    dataset = open_dataset(data, split) if split or predictions else open_everything(data)
    require(len(dataset), f"{data}: split {dataset.split!r} has no frames")
    results, trained_on = None, 0
    if predictions:
        dataset, provenance = traced(dataset, predictions)
        results = read_results(dataset, predictions, partial)
        dataset = results.dataset
        trained_on = trained_frames(dataset, provenance) if dataset.is_labelled else 0
    if out:
        from boxwright.report.page import report_page

        output = Output.of(out, "view", "report", force, dataset)
        with accounted(strict=False):
            output.write([report_page(dataset, results, trained_on)])
        print(f"Wrote a report to {out}")
        return

    from boxwright.report.viewer import Viewer

    viewer = Viewer(dataset, results, port)
    print(f"Open {viewer.address} in a browser. Ctrl+C stops it.", flush=True)
    viewer.server.sleep_forever()

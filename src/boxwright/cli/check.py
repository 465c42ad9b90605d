from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from boxwright.cli.options import Data, Force


def check(
    data: Data,
    json: Annotated[Path | None, Option(help="Also write everything to this file.")] = None,
    split: Annotated[str | None, Option(help="Default: every frame.")] = None,
    force: Force = False,
) -> None:
    """Find wrong labels, files and calibration. Exits with 1 if any would spoil training."""
    import msgspec

    from boxwright import checks
    from boxwright.layouts import open_dataset, open_everything
    from boxwright.omissions import Ledger
    from boxwright.outputs import Output
    from boxwright.report.tables import survey_text

    with Ledger() as opening:
        dataset = open_dataset(data, split) if split else open_everything(data)
    output = json and Output.of(json, "check", "findings", force, dataset)
    survey = checks.check(dataset, opening=opening.notable())
    print(survey_text(survey), flush=True)
    if output:
        output.write([dumps(msgspec.to_builtins(survey), indent=2) + "\n"])
    if any(finding.spoils for finding in survey.findings):
        raise Exit(1)

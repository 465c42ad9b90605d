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
    from boxwright.cli.outputs import require_own_json, write_json
    from boxwright.data import open_dataset, open_everything
    from boxwright.report.tables import survey_text

    require_own_json(json, data, force)
    survey = checks.check(open_dataset(data, split) if split else open_everything(data))
    print(survey_text(survey))
    write_json(json, msgspec.to_builtins(survey))
    if any(finding.spoils for finding in survey.findings):
        raise Exit(1)

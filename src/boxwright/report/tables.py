"""Errors and surveys as tables, and those as plain text."""

from boxwright.checks import Survey
from boxwright.metrics.breakdown import CAUSES, Breakdown
from boxwright.metrics.scores import Table


def breakdown_tables(errors: Breakdown) -> list[Table]:
    heads = ["labels", "miss rate", *CAUSES]
    rows = {}
    for kind, named in errors.tables.items():
        for name, figures in named.items():
            rows[name if kind == "all" else f"{kind}: {name}"] = [figures[head] for head in heads]
    title = f"Errors of the boxes that score {errors.min_score:.3g} or more"
    return [Table.of(title, heads, rows, [0, 3] + [0] * len(CAUSES))]


def breakdown_text(errors: Breakdown) -> str:
    (own,) = breakdown_tables(errors)
    return f"{own.title}\n{own.text()}"


def survey_tables(survey: Survey) -> list[Table]:
    classes = {
        name: [own["boxes"], *own["size"], own["points"]] for name, own in survey.classes.items()
    }
    tables = [
        Table.of("Counts", ["count"], {name: [count] for name, count in survey.counts.items()}, 0),
        Table.of("Point fields", ["least", "greatest"], survey.ranges, 2),
        Table.of(
            "Classes, with medians",
            ["boxes", "length", "width", "height", "points"],
            classes,
            [0, 2, 2, 2, 0],
        ),
    ]
    return [own for own in tables if own.rows]


def survey_text(survey: Survey) -> str:
    findings = list(map(str, survey.findings)) or ["No findings."]
    return "\n\n".join([*(own.text(own.title) for own in survey_tables(survey)), *findings])

"""Scores, errors and surveys as tables, and those as plain text."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from boxwright.checks import Survey
from boxwright.metrics import Scores
from boxwright.metrics.breakdown import CAUSES, Breakdown
from boxwright.layouts.kitti.scores import LEVELS, METRICS, KittiScores
from boxwright.layouts.nuscenes.detection_scores import DISTANCES, DetectionScores
from boxwright.layouts.nuscenes.tracking_scores import SUMMED, TrackingScores
from boxwright.metrics.plain import PlainScores


class Table(NamedTuple):
    title: str
    heads: Sequence[str]
    rows: Sequence[tuple[str, Sequence[str]]]
    notes: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        title: str,
        heads: Sequence[str],
        rows: Mapping[str, Sequence[float | None]],
        digits: Sequence[int] | int,
    ) -> "Table":
        """With a dash for NaN or None."""
        places = [digits] * len(heads) if isinstance(digits, int) else digits

        def cells(values: Sequence[float | None]) -> list[str]:
            pairs = zip(values, places, strict=True)
            return ["-" if v is None else f"{v:.{n}f}".replace("nan", "-") for v, n in pairs]

        return cls(title, heads, [(name, cells(values)) for name, values in rows.items()])

    def text(self, corner: str = "") -> str:
        """Columns as wide as they need to be."""
        lines = [[corner, *self.heads], *([name, *cells] for name, cells in self.rows)]
        first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
        return "\n".join(
            "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
        )


def table(scores: Scores) -> str:
    if isinstance(scores, KittiScores):
        return _kitti_table(scores)
    (own,) = score_tables(scores)
    return "\n\n".join([own.text(), *own.notes])


def score_tables(scores: Scores) -> list[Table]:
    if isinstance(scores, KittiScores):
        heads = [f"{points} {level}" for points in ("R40", "R11") for level in LEVELS]
        rows = {
            f"{name} {metric}": [v for values in metrics[metric].values() for v in values]
            for name, metrics in scores.ap.items()
            for metric in METRICS
            if metric in metrics
        }
        return [Table.of("KITTI AP, in percent", heads, rows, 2)._replace(notes=scores.notes)]
    if isinstance(scores, PlainScores):
        own = _plain(scores)
    else:
        own = _detection(scores) if isinstance(scores, DetectionScores) else _tracking(scores)
    return [own._replace(notes=["   ".join(f"{k} {v:.4f}" for k, v in scores.headline().items())])]


def breakdown_tables(errors: Breakdown) -> list[Table]:
    heads, rows = ["labels", "miss rate", *CAUSES], {}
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


def _kitti_table(scores: KittiScores) -> str:
    """AP in percent for every class and metric, followed by the notes."""
    levels = "".join(f"{level:>10}" for level in LEVELS)
    lines = [f"{'':18}{'AP R40':^34}{'AP R11':^34}".rstrip(), f"{'':18}{levels}    {levels}"]
    for name, metrics in scores.ap.items():
        for metric in (metric for metric in METRICS if metric in metrics):
            blocks = ("".join(f"{v:10.2f}" for v in values) for values in metrics[metric].values())
            lines.append(f"{name:12}{metric:6}{'    '.join(blocks)}")
    if scores.notes:
        lines += ["", *scores.notes]
    return "\n".join(lines)


def _plain(scores: PlainScores) -> Table:
    forms = {"3d": "3D {}", "bev": "BEV {}", "distance": "{} m"}
    first = next(iter(scores.classes.values()), {})
    columns = [(kind, threshold) for kind in forms for threshold in first.get(kind, ())]
    rows = {
        name: [own["labels"], *(own[kind][t] for kind, t in columns), own["heading_error"]]
        for name, own in scores.classes.items()
    }
    heads = ["labels", *(forms[kind].format(t) for kind, t in columns), "heading"]
    title = "AP in percent by IoU and by centre distance, and the heading's error in radians"
    return Table.of(title, heads, rows, [0, *[1] * len(columns), 3])


def _detection(scores: DetectionScores) -> Table:
    summary = scores.summary
    rows = {
        name: [ap, *summary["label_aps"][name].values(), *summary["label_tp_errors"][name].values()]
        for name, ap in summary["mean_dist_aps"].items()
    }
    means = [sum(row[1 + k] for row in rows.values()) / len(rows) for k in range(len(DISTANCES))]
    rows["(mean)"] = [summary["mean_ap"], *means, *summary["tp_errors"].values()]
    heads = [
        "AP",
        *(f"{distance:g} m" for distance in DISTANCES),
        "ATE",
        "ASE",
        "AOE",
        "AVE",
        "AAE",
    ]
    return Table.of("nuScenes detection", heads, rows, 3)


def _tracking(scores: TrackingScores) -> Table:
    figures = scores.summary["label_metrics"]
    rows = {name: [values[name] for values in figures.values()] for name in figures["amota"]}
    rows["(all)"] = [scores.summary[key] for key in figures]
    fewer = {"gt": 0, "faf": 1, "tid": 2, "lgd": 2} | dict.fromkeys(SUMMED, 0)
    return Table.of(
        "Tracking", [key.upper() for key in figures], rows, [fewer.get(key, 3) for key in figures]
    )

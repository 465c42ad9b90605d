"""Scores as plain text."""

from collections.abc import Mapping, Sequence

from boxwright.metrics import Scores
from boxwright.metrics.kitti import LEVELS, METRICS, KittiScores
from boxwright.metrics.nuscenes_detection import DISTANCES, DetectionScores
from boxwright.metrics.nuscenes_tracking import SUMMED, TrackingScores


def table(scores: Scores) -> str:
    if isinstance(scores, KittiScores):
        return _kitti_table(scores)
    body = _detection(scores) if isinstance(scores, DetectionScores) else _tracking(scores)
    return f"{body}\n\n" + "   ".join(f"{k} {v:.4f}" for k, v in scores.headline().items())


def _kitti_table(scores: KittiScores) -> str:
    """AP in percent for every class and metric, followed by the notes."""
    levels = "".join(f"{level:>10}" for level in LEVELS)
    lines = [f"{'':18}{'AP R40':^34}{'AP R11':^34}".rstrip(), f"{'':18}{levels}    {levels}"]
    for name, metrics in scores.ap.items():
        for metric in (metric for metric in METRICS if metric in metrics):
            blocks = ("".join(f"{v:10.2f}" for v in values) for values in metrics[metric].values())
            lines.append(f"{name:12}{metric:6}{'    '.join(blocks)}")
    return "\n".join([*lines, *[""] * bool(scores.notes), *scores.notes])


def _detection(scores: DetectionScores) -> str:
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
    return _grid(heads, rows, [3] * len(heads))


def _tracking(scores: TrackingScores) -> str:
    figures = scores.summary["label_metrics"]
    rows = {name: [values[name] for values in figures.values()] for name in figures["amota"]}
    rows["(all)"] = [scores.summary[key] for key in figures]
    fewer = {"gt": 0, "faf": 1, "tid": 2, "lgd": 2} | dict.fromkeys(SUMMED, 0)
    return _grid([key.upper() for key in figures], rows, [fewer.get(key, 3) for key in figures])


def _grid(heads: Sequence[str], rows: Mapping[str, Sequence[float]], digits: Sequence[int]) -> str:
    """Columns as wide as they need to be, with a dash for NaN."""
    lines = [["", *heads]]
    for name, values in rows.items():
        cells = (f"{v:.{n}f}".replace("nan", "-") for v, n in zip(values, digits, strict=True))
        lines.append([name, *cells])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]) for name, *cells in lines
    )

"""Scores as plain text."""

from boxwright.metrics.kitti import LEVELS, METRICS, KittiScores


def kitti_table(scores: KittiScores) -> str:
    """AP in percent for every class and metric, followed by the notes."""
    levels = "".join(f"{level:>10}" for level in LEVELS)
    lines = [f"{'':18}{'AP R40':^34}{'AP R11':^34}".rstrip(), f"{'':18}{levels}    {levels}"]
    for name, metrics in scores.ap.items():
        for metric in (metric for metric in METRICS if metric in metrics):
            blocks = ("".join(f"{v:10.2f}" for v in values) for values in metrics[metric].values())
            lines.append(f"{name:12}{metric:6}{'    '.join(blocks)}")
    return "\n".join([*lines, *[""] * bool(scores.notes), *scores.notes])

"""The code's priors, from a training set."""

import numpy as np
import torch

from boxwright.console import note
from boxwright.geometry import Array
from boxwright.models.smoke.coder import SIZE, Coder
from boxwright.models.smoke.config import SmokeConfig

_LEAST_DEVIATION = 1.0  # metres, for a class whose labels all stand at one depth


def fitted_coder(config: SmokeConfig, boxes: Array, labels: Array, focal_lengths: Array) -> Coder:
    """For (N, 7) camera boxes, with each one's class and its camera's focal length in cells.

    A class with no labels gets the statistics of all. A note counts the sizes out of reach.
    """
    code = config.code
    reference = float(np.median(focal_lengths))
    values = np.column_stack([boxes[:, SIZE], boxes[:, 2] * reference / focal_lengths])
    sizes, depths = [], []
    for label, name in enumerate(config.classes):
        own = values[labels == label] if (labels == label).any() else values
        *size, depth = np.exp(np.log(own).mean(0)) if code.means == "log" else own.mean(0)
        sizes.append(code.sizes.get(name, size))
        depths.append(code.depths.get(name, (depth, max(own[:, 3].std(), _LEAST_DEVIATION))))
    priors = (torch.tensor(rows, dtype=torch.float32) for rows in (sizes, depths))
    options = code.size_range, code.size_order, code.focal_tolerance
    coder = Coder(next(priors), next(priors), reference, *options)

    inputs = torch.from_numpy(boxes), torch.from_numpy(labels), torch.eye(3, 4)
    if len(beyond := labels[~coder.encode(*inputs).expressible.numpy()]):
        counts = zip(config.classes, np.bincount(beyond, minlength=len(sizes)), strict=True)
        listed = ", ".join(f"{name} {count}" for name, count in counts if count)
        note(
            f"{len(beyond)} of {len(labels)} labels ({listed}) have a side over "
            f"{np.exp(code.size_range / 2):.2f} times above or below their class's mean, which the "
            "code cannot express. A higher model.code.size_range would reach them."
        )
    return coder

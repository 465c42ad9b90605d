"""Intensity scales: finding a dataset's, and bringing a scan to a model's."""

import numpy as np

from boxwright.data.dataset import Dataset
from boxwright.errors import require
from boxwright.geometry import Array


def intensity_scale(dataset: Dataset) -> float:
    """The brightest return's value: as declared, or 1, 255 or a wider range of bits. 0 for none."""
    if "intensity" not in dataset.point_fields or dataset[0].intensity_scale:
        return dataset[0].intensity_scale or 0.0
    values = np.concatenate([frame.read_points(1)[:, 3] for frame in dataset.sample(8)])
    top = float(np.quantile(values, 0.999)) if len(values) else 0
    return 1.0 if top <= 1.5 else 255.0 if top <= 256 else 2.0 ** np.ceil(np.log2(top)).item() - 1


def intensity_factor(values: Array, own: float | None, wanted: float, name: str) -> float:
    """What brings these intensities to a model's scale of `wanted`.

    Unless their `own` scale is known, they are left alone while they could be on the model's.
    """
    if own or not wanted:
        return wanted / own if own and wanted else 1.0
    sample = values[np.isfinite(values)]
    if wanted > 2 and len(sample) > 100 and sample.max() <= 1 and (sample % 1).any():
        return wanted
    if (sample > 2 * wanted).sum() <= 0.05 * len(sample):
        return 1.0
    require(
        sample.max() <= 255,
        f"{name}: has intensities up to {sample.max():g}, but the model's go up to {wanted:g}. "
        "Scale them, or give their intensity_scale in the dataset.toml of a dataset's folder",
    )
    return wanted / 255

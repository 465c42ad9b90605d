"""A trained CenterPoint's weights, arranged for one with other classes, groups or point fields."""

from collections.abc import Sequence
from statistics import mode

import torch

from boxwright.engine.inheritance import class_rows, picked, places_of
from boxwright.engine.method import Trained
from boxwright.engine.model_file import State
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.centerpoint.network import CenterHead, LinearHead

_NORM = "weight", "bias", "running_mean", "running_var"
# For each built-in encoder: the weight that reads the points, and its inputs' units.
_FIRST_LAYERS = {
    "pillars": ("encoder.layers.0.linear.weight", "encoder.layers.0.units"),
    "voxels": ("encoder.entries.0.weight", "encoder.units"),
}


def arranged(
    source: Trained[CenterPoint],
    model: CenterPoint,
    fields: Sequence[str],
    intensity_scale: float,
    rise: float = 0.0,
) -> State:
    """Where classes and fields are the source's, the model gives what the source does. So does one
    with pillars whose range and scans are higher by `rise`.
    """
    weights = source.model.state_dict()
    if model.config.encoder == source.model.config.encoder in _FIRST_LAYERS:
        weights |= _first_layer(source, model, fields, intensity_scale)
        if model.config.encoder == "pillars":
            weight, units = (weights[name] for name in _FIRST_LAYERS["pillars"])
            means = "encoder.layers.0.norm.running_mean"
            weights[means] = weights[means] + weight[:, 2] / units[2] * rise
    bias = "head.bias" if "head.bias" in weights else "head.boxes.bias"
    weights[bias] = weights[bias].clone()
    weights[bias][:, source.model.coder.parts["z"]] += rise
    body = {name: values for name, values in weights.items() if not name.startswith("head.")}
    if type(model.head) is not type(source.model.head):
        return body
    return body | _head(weights, source.model, model)


def _first_layer(
    source: Trained[CenterPoint], model: CenterPoint, fields: Sequence[str], intensity_scale: float
) -> State:
    """A new field starts with no effect. Offsets within a pillar stay in shares of its side."""
    weight, units = _FIRST_LAYERS[model.config.encoder]
    given, known, own_units = source.model.state_dict(), source.header, model.state_dict()[units]
    places = places_of(fields, known.point_fields)
    places += range(len(known.point_fields), len(given[units]))
    ratios = own_units / picked(given[units], places, fill=1)
    if "intensity" in fields and intensity_scale and known.intensity_scale:
        ratios[fields.index("intensity")] *= known.intensity_scale / intensity_scale
    ratios[len(fields) :].view(-1, 3)[:, :2] *= (
        source.model.config.pillar_size / model.config.pillar_size
    )
    moved = picked(given[weight], places, axis=1, fill=0).movedim(1, -1) * ratios
    return {weight: moved.movedim(-1, 1), units: own_units}


def _head(weights: State, source: CenterPoint, model: CenterPoint) -> State:
    """Each group takes the branches of the source's group that has most of its classes."""
    owners = [k for k, group in enumerate(source.config.groups) for _ in group]
    by_group = [places_of(group, source.config.classes) for group in model.config.groups]
    groups = [mode([owners[p] for p in places if p >= 0] or [0]) for places in by_group]
    own, theirs = model.coder.parts, source.coder.parts
    outputs = [
        theirs[name].start + k if name in theirs else -1
        for name, part in own.items()
        for k in range(part.stop - part.start)
    ]
    if isinstance(model.head, LinearHead):
        heat = class_rows(weights, "head.heat", [p for places in by_group for p in places])
        names = "head.weight", "head.bias"
        return heat | {name: picked(weights[name][groups], outputs, axis=1) for name in names}

    assert isinstance(source.head, CenterHead)
    head = {name: values for name, values in weights.items() if name.startswith("head.shared.")}
    head |= _heat(weights, owners, groups, by_group)
    count, gain = len(source.config.groups), source.head.boxes.gain / model.head.boxes.gain
    branches = places_of(list(own), list(theirs))
    for name in "head.boxes.hidden", *(f"head.boxes.norm.{part}" for part in _NORM):
        blocks = weights[name].unflatten(0, (count, len(theirs), -1))[groups]
        head[name] = picked(blocks, branches, axis=1).flatten(0, 2)
    for name, factor in ("head.boxes.weight", gain), ("head.boxes.bias", 1):
        head[name] = factor * picked(weights[name][groups], outputs, axis=1)
    return head


def _heat(weights: State, owners: list[int], groups: list[int], by_group: list[list[int]]) -> State:
    """A class reads only its own group's hidden layer, so one that changes group counts as new."""
    hidden = "conv.weight", *(f"norm.{part}" for part in _NORM)
    names = (f"head.heat_hidden.{part}" for part in hidden)
    heat = {n: weights[n].unflatten(0, (owners[-1] + 1, -1))[groups].flatten(0, 1) for n in names}
    rows = []
    for group, places in zip(groups, by_group, strict=True):
        members = [place for place, owner in enumerate(owners) if owner == group]
        own = {name: weights[name][members] for name in ("head.heat.weight", "head.heat.bias")}
        within = [members.index(place) if place in members else -1 for place in places]
        rows.append(class_rows(own, "head.heat", within))
    return heat | {name: torch.cat([own[name] for own in rows]) for name in rows[0]}

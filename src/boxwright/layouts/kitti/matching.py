"""The loops of KITTI's evaluation.

Overlaps are computed once, and only the few pairs that could ever match are kept. Each of the
evaluator's 41 rematches then walks that short list and not the frames.
"""

import numpy as np

from boxwright.geometry import Array
from boxwright.ops.cpu.boxes import box_iou, load_box
from boxwright.ops.cpu.compiling import kernel

SKIPPED, COUNTED, NEUTRAL = -1, 0, 1
SLOTS = 41
_LEAST_OVERLAP = 0.5  # of any class


@kernel
def _intersection(a: Array, b: Array) -> float:
    width, height = min(a[2], b[2]) - max(a[0], b[0]), min(a[3], b[3]) - max(a[1], b[1])
    return width * height if width > 0 and height > 0 else 0.0


@kernel
def _area(outline: Array) -> float:
    return (outline[2] - outline[0]) * (outline[3] - outline[1])


@kernel
def overlapping_pairs(
    label_outlines: Array,
    label_boxes: Array,
    label_starts: Array,
    outlines: Array,
    boxes: Array,
    starts: Array,
) -> tuple[Array, Array]:
    """The (label, result) pairs that could match, in file order, and their 2D, BEV and 3D IoU."""
    found = []
    for frame in range(len(starts) - 1):
        flat = [load_box(boxes, j, True) for j in range(starts[frame], starts[frame + 1])]
        for i in range(label_starts[frame], label_starts[frame + 1]):
            label = load_box(label_boxes, i, True)
            for j in range(starts[frame], starts[frame + 1]):
                image = _intersection(label_outlines[i], outlines[j])
                if image:
                    image /= _area(label_outlines[i]) + _area(outlines[j]) - image
                bev = box_iou(label, flat[j - starts[frame]])
                if image > _LEAST_OVERLAP or bev > _LEAST_OVERLAP:  # 3D IoU never exceeds BEV
                    volume = box_iou(load_box(label_boxes, i, False), load_box(boxes, j, False))
                    found.append((i, j, image, bev, volume))
    pairs, overlaps = np.empty((len(found), 2), np.int64), np.empty((len(found), 3))
    for k, row in enumerate(found):
        pairs[k, 0], pairs[k, 1], overlaps[k, 0], overlaps[k, 1], overlaps[k, 2] = row
    return pairs, overlaps


@kernel
def dont_care_cover(
    label_outlines: Array, dont_care: Array, label_starts: Array, outlines: Array, starts: Array
) -> Array:
    """The greatest share of each result's 2D box that lies in one DontCare region."""
    cover = np.zeros(len(outlines))
    for frame in range(len(starts) - 1):
        for i in range(label_starts[frame], label_starts[frame + 1]):
            for j in range(starts[frame], starts[frame + 1] if dont_care[i] else 0):
                shared = _intersection(label_outlines[i], outlines[j])
                if shared:
                    cover[j] = max(cover[j], shared / _area(outlines[j]))
    return cover


@kernel
def _match(
    pairs: Array, merits: Array, scores: Array, least: float, label_roles: Array, roles: Array
) -> Array:
    """Label by label, take the free result of greatest merit. Returns the pairs that were taken."""
    taken = np.zeros(len(scores), np.bool_)
    chosen = np.empty(len(pairs), np.int64)
    count = 0
    best = -1
    for k in range(len(pairs)):
        label, result = pairs[k, 0], pairs[k, 1]
        usable = label_roles[label] != SKIPPED and roles[result] != SKIPPED
        free = usable and not taken[result] and scores[result] >= least
        if free and (best < 0 or merits[k] > merits[best]):
            best = k
        if best >= 0 and (k + 1 == len(pairs) or pairs[k + 1, 0] != label):
            taken[pairs[best, 1]], chosen[count] = True, best
            best, count = -1, count + 1
    return chosen[:count]


@kernel
def _thresholds(scores: Array, label_count: int) -> list[float]:
    """Of the falling scores of the hits, those nearest to the recalls 0, 1/40, ..., 1."""
    chosen = []
    recall = 0.0
    for i, score in enumerate(scores):
        left, right = (i + 1) / label_count, (i + 2) / label_count
        if i == len(scores) - 1 or right - recall >= recall - left:
            chosen.append(score)
            recall += 1 / (SLOTS - 1)
    return chosen


def precision_curves(
    pairs: Array,
    overlaps: Array,
    similarity: Array,
    scores: Array,
    excused: Array,
    label_roles: Array,
    roles: Array,
) -> Array:
    """(2, 41): precision and orientation similarity at each score threshold, then zeros."""
    labels, results = pairs.T
    is_hit = (label_roles[labels] == COUNTED) & (roles[results] == COUNTED)
    chosen = _match(pairs, scores[results], scores, -np.inf, label_roles, roles)
    hit_scores = -np.sort(-scores[results[chosen[is_hit[chosen]]]])

    # From here on the greatest overlap wins, and a neutral result is only a last resort.
    merits = np.where(roles[results] == COUNTED, overlaps, 0.0)
    could_be_false = (roles == COUNTED) & ~excused
    curves = np.zeros((2, SLOTS))
    for slot, least in enumerate(_thresholds(hit_scores, int((label_roles == COUNTED).sum()))):
        chosen = _match(pairs, merits, scores, least, label_roles, roles)
        hits = chosen[is_hit[chosen]]
        false = np.count_nonzero(could_be_false & (scores >= least))
        false -= np.count_nonzero(could_be_false[results[chosen]])
        curves[:, slot] = np.array([len(hits), similarity[hits].sum()]) / max(len(hits) + false, 1)
    return curves

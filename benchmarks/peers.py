"""Compiled operators that pip can install: torchvision's rotated IoU and OpenCV's rotated NMS."""

import numpy as np
import torch


def _rectangles(boxes, sign):
    return torch.cat([boxes[:, [0, 1, 3, 4]], sign * boxes[:, 6:7].rad2deg()], 1)


def torchvision_iou(a, b):
    from torchvision.ops import box_iou

    try:
        return box_iou(_rectangles(a, -1), _rectangles(b, -1), fmt="cxcywhr")
    except ValueError as error:
        raise NotImplementedError("this torchvision has no rotated IoU") from error


def torchvision_nms(boxes, scores, threshold):
    """torchvision has no rotated NMS, so this sweeps over its IoU matrix."""
    order = scores.argsort(descending=True)
    clashes = (torchvision_iou(boxes[order], boxes[order]) > threshold).cpu().numpy()
    kept, dropped = [], np.zeros(len(boxes), bool)
    for i, row in enumerate(clashes):
        if not dropped[i]:
            kept.append(i)
            dropped |= row
    return order[kept]


def opencv_nms(boxes, scores, threshold):
    import cv2

    rows = [((x, y), (w, h), turn) for x, y, w, h, turn in _rectangles(boxes, 1).tolist()]
    return torch.as_tensor(cv2.dnn.NMSBoxesRotated(rows, scores.tolist(), 0, threshold)).long()

"""Asks nuscenes-devkit for its answers. It runs in the devkit's environment, not in Boxwright's."""

import json
import sys
from pathlib import Path

import numpy as np
from nuscenes import NuScenes
from nuscenes.eval.common.config import config_factory
from nuscenes.utils.data_classes import LidarPointCloud

VERSION = "v1.0-trainval"


def scores(root, results, out):
    folder = str(Path(out).parent)
    if "tracking_id" in Path(results).read_text():
        from nuscenes.eval.tracking.evaluate import TrackingEval

        config = config_factory("tracking_nips_2019")
        judge = TrackingEval(config, results, "val", folder, VERSION, root, verbose=False)
    else:
        from nuscenes.eval.detection.evaluate import DetectionEval

        dataset, config = NuScenes(VERSION, root, False), config_factory("detection_cvpr_2019")
        judge = DetectionEval(dataset, config, results, "val", folder, verbose=False)
    summary = judge.evaluate()[0].serialize()
    del summary["eval_time"]
    Path(out).write_text(json.dumps(summary))


def frames(root, out):
    """For each sample: its merged cloud, and its boxes in the LiDAR's and a camera's frame."""
    dataset, arrays = NuScenes(VERSION, root, False), {}
    for sample in dataset.sample:
        cloud, ages = LidarPointCloud.from_file_multisweep(
            dataset, sample, "LIDAR_TOP", "LIDAR_TOP", nsweeps=10
        )
        boxes = dataset.get_sample_data(sample["data"]["LIDAR_TOP"])[1]
        seen = dataset.get_sample_data(sample["data"]["CAM_BACK"], box_vis_level=2)[1]
        arrays[f"{sample['token']}-points"] = np.vstack([cloud.points, ages]).T
        arrays[f"{sample['token']}-boxes"] = [
            [
                *(*box.center, *box.wlh[[1, 0, 2]], np.arctan2(*box.rotation_matrix[1::-1, 0])),
                *(*dataset.box_velocity(box.token)[:2], *other.center),
            ]
            for box, other in zip(boxes, seen, strict=True)
        ]
    np.savez(out, **arrays)


if __name__ == "__main__":
    {"scores": scores, "frames": frames}[sys.argv[1]](*sys.argv[2:])

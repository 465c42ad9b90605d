"""For a detector or an encoder of one's own."""

from boxwright.data.augment.images import warped
from boxwright.data.augment.scene import move_boxes, random_move
from boxwright.detectors.centerpoint.network import example_scan
from boxwright.engine.inference.detector import Detector, RunOptions, SingleFrameDetector
from boxwright.engine.inference.network import Network
from boxwright.engine.method import Method
from boxwright.engine.training.batches import Batches, ShuffledBatches, padded_boxes, padded_points
from boxwright.engine.training.objective import Objective, ParameterGroup
from boxwright.geometry import transform_points
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.centerpoint.model import CenterPoint
from boxwright.models.detections import Detections
from boxwright.models.lidar.encoder import BevEncoder
from boxwright.models.settings import SCENE_KEYS, ModelSettings
from boxwright.models.sync import global_sum
from boxwright.ops.pillars import group_points, pool_max
from boxwright.settings import Settings

__all__ = [
    "SCENE_KEYS",
    "Batches",
    "BevEncoder",
    "CenterPoint",
    "CenterPointConfig",
    "Detections",
    "Detector",
    "Method",
    "ModelSettings",
    "Network",
    "Objective",
    "ParameterGroup",
    "RunOptions",
    "Settings",
    "ShuffledBatches",
    "SingleFrameDetector",
    "example_scan",
    "global_sum",
    "group_points",
    "move_boxes",
    "padded_boxes",
    "padded_points",
    "pool_max",
    "random_move",
    "transform_points",
    "warped",
]

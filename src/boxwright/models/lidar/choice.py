"""The encoder that a recipe names."""

from boxwright.errors import require
from boxwright.models.centerpoint.config import CenterPointConfig
from boxwright.models.lidar.encoder import BevEncoder
from boxwright.models.lidar.pillars import PillarEncoder
from boxwright.models.lidar.voxels import VoxelBackbone

_BUILT_IN: dict[str, type[BevEncoder]] = {"pillars": PillarEncoder, "voxels": VoxelBackbone}


def encoder_type(config: CenterPointConfig) -> type[BevEncoder]:
    kind = _BUILT_IN.get(config.encoder) or config.other_encoder()
    require(issubclass(kind, BevEncoder), f"the encoder {config.encoder!r} is no BevEncoder")
    return kind

"""SMOKE, whole: an image to camera boxes, and images with labels to losses."""

from functools import partial

import torch
from torch import Tensor, nn

from boxwright.models.detections import Detections
from boxwright.models.image.backbone import Backbone, GroupNorm, computing_in, store_convolutions
from boxwright.models.smoke.coder import Coder
from boxwright.models.smoke.config import SmokeConfig
from boxwright.models.smoke.decoder import pick
from boxwright.models.smoke.loss import Criterion
from boxwright.models.smoke.network import AggregatingNeck, Head, LightNeck


class Smoke(nn.Module):
    """Images are (B, H, W, 3) standardised RGB, and `grid_from_cam` (B, 3, 4) projects to cells.

    No method waits for the host. `dtype` is the type that the convolutions run in.
    """

    def __init__(self, config: SmokeConfig, pretrained: bool = False) -> None:
        """The coder's priors are placeholders until they are fitted or loaded."""
        super().__init__()
        self.config = config
        classes = len(config.classes)
        code = config.code
        norm = GroupNorm if config.norm == "group" else nn.BatchNorm2d
        self.backbone = Backbone(
            config.backbone, config.strides, pretrained, config.norm == "group"
        )
        self.neck: LightNeck | AggregatingNeck
        if config.neck == "light":
            self.neck = LightNeck(self.backbone.channels, config.light_channels, norm)
        else:
            self.neck = AggregatingNeck(self.backbone.channels, norm, config.neck == "deformable")
        self.head = Head(self.neck.out_channels, config.head_channels, classes, norm)
        priors = torch.ones(classes, 3), torch.tensor([25.0, 10])
        self.coder = Coder(*priors, 0, code.size_range, code.size_order, code.focal_tolerance)
        self.criterion = Criterion(config.map_shape, config.loss)

    def forward(
        self, images: Tensor, grid_from_cam: Tensor, dtype: torch.dtype = torch.float32
    ) -> Detections:
        logits, hidden = self.maps(images, dtype)
        codes_at = partial(self.head.codes_at, hidden)
        return pick(self.coder, logits, codes_at, grid_from_cam, self.config.decode)

    def losses(
        self,
        images: Tensor,
        grid_from_cam: Tensor,
        boxes: Tensor,
        labels: Tensor,
        taught: Tensor,
        dtype: torch.dtype = torch.float32,
    ) -> dict[str, Tensor]:
        """Named scalars to be summed. The arguments are described in `Criterion`."""
        targets = self.criterion.targets(self.coder, boxes, labels, grid_from_cam)
        logits, hidden = self.maps(images, dtype)
        codes = self.head.codes_at(hidden, targets.places)
        return self.criterion(self.coder, logits, codes, targets, grid_from_cam, taught)

    def maps(self, images: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        with computing_in(dtype, images):
            return self.head(self.neck(self.backbone(images.to(dtype).permute(0, 3, 1, 2))))

    def fold(self, dtype: torch.dtype) -> None:
        for part in self.neck, self.head:
            for unit in (module for module in part.modules() if isinstance(module, nn.Sequential)):
                if isinstance(unit[0], nn.Conv2d) and isinstance(unit[1], nn.BatchNorm2d):
                    unit[0], unit[1] = nn.utils.fuse_conv_bn_eval(unit[0], unit[1]), nn.Identity()
            store_convolutions(part, dtype)

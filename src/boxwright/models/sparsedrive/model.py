"""SparseDrive, whole: images to tracked boxes, and images with labels to losses."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from boxwright.models.image.backbone import Backbone, FeaturePyramid, computing_in
from boxwright.models.sparsedrive.anchors import encode
from boxwright.models.sparsedrive.config import SparseDriveConfig
from boxwright.models.sparsedrive.decoder import Ranked, inherit, rank
from boxwright.models.sparsedrive.denoising import Denoiser, Noisy
from boxwright.models.sparsedrive.depth import DepthLoss
from boxwright.models.sparsedrive.head import Head, Outputs
from boxwright.models.sparsedrive.loss import SetLoss
from boxwright.models.sparsedrive.memory import Memory, Motion
from boxwright.ops.aggregation import Pyramid


class Views(NamedTuple):
    images: Tensor  # (B, cameras, H, W, 3) standardised RGB
    image_from_lidar: Tensor  # (B, cameras, 3, 4), with pixel (0, 0) spanning 0 to 1; 0 for padding


class Labels(NamedTuple):
    boxes: Tensor  # (B, M, 9), with NaN for an unknown velocity
    labels: Tensor  # (B, M), padded at the end with -1
    objects: Tensor  # (B, M), the same number for an object in every frame
    depths: Tensor  # (B, cameras, rows, columns) at the first stride; infinity where unknown
    focal_lengths: Tensor  # (B, cameras)


class SparseDrive(nn.Module):
    """No method waits for the host. `dtype` is the type of features; boxes stay float32."""

    def __init__(self, config: SparseDriveConfig, pretrained: bool = False) -> None:
        """With `pretrained`, the backbone starts from the weights that the recipe names."""
        super().__init__()
        self.config, channels = config, config.channels
        self.backbone = Backbone(config.backbone, config.strides, pretrained)
        self.pyramid = FeaturePyramid(self.backbone.channels, channels, config.pyramid_kernel)
        self.depth = DepthLoss(channels, config.depth_levels * config.learns_depth)
        self.head = Head(config)
        self.criterion = SetLoss(config.classes, config.loss)
        self.denoiser = Denoiser(config.denoising, channels, self.criterion)

    def blank_memory(self, frames: int) -> tuple[Memory, Noisy]:
        """What to pass before the first frame. Only `losses` takes the second."""
        config = self.config
        noisy = Noisy.blank(frames, config.denoising, config.channels)
        return Memory.blank(frames, config.memory.size, config.channels), noisy

    def forward(
        self,
        views: Views,
        motion: Motion,
        memory: Memory,
        dtype: torch.dtype = torch.float32,
        tracks: bool = False,
    ) -> tuple[Ranked, Tensor, Memory]:
        """The boxes, their (B, K) track ids, and the memory for the next frame."""
        return self.report(*self.look(views, motion, memory, dtype), tracks)

    def look(
        self, views: Views, motion: Motion, memory: Memory, dtype: torch.dtype
    ) -> tuple[Outputs, Memory, Tensor]:
        """The last layer's queries, the next memory, and each query's id."""
        memory, interval = memory.recalled(motion, self.config.memory)
        pyramid = self._pyramid(self.maps(views.images, dtype), views)
        out = self.head(pyramid, views.image_from_lidar, memory, interval, dtype)
        return out, *self._remember(memory, out)

    def report(
        self, out: Outputs, memory: Memory, ids: Tensor, tracks: bool
    ) -> tuple[Ranked, Tensor, Memory]:
        found = rank(out.logits[-1], out.anchors[-1], out.quality[-1], self.config.decode, tracks)
        ids = ids.gather(1, found.queries)
        if tracks and self.config.decode.nms_iou < 1:
            ids, remembered = inherit(found, ids, memory.ids)
            memory = memory._replace(ids=remembered)
        return found, ids, memory

    def losses(
        self,
        views: Views,
        motion: Motion,
        truth: Labels,
        past: tuple[Memory, Noisy],
        dtype: torch.dtype = torch.float32,
    ) -> tuple[dict[str, Tensor], tuple[Memory, Noisy]]:
        """Named scalars to be summed, and what the next frame takes as `past`."""
        config, count, denoiser = self.config, self.config.queries, self.denoiser
        memory, interval = past[0].recalled(motion, config.memory)
        old = past[1]
        maps = self.maps(views.images, dtype)
        known = (truth.labels, encode(truth.boxes))
        noisy = None
        if config.denoising.groups:
            noisy = (
                denoiser.draw(*known, truth.objects),
                denoiser.recalled(old, motion, memory.valid),
            )
        inputs = self._pyramid(maps, views), views.image_from_lidar, memory, interval, dtype
        out = self.head(*inputs, noisy, every_layer=True)

        terms = self.criterion(*(values[:, :, :count] for values in out[:3]), *known)
        if config.learns_depth:
            depth = self.depth(maps, truth.depths.flatten(0, 1), truth.focal_lengths.ravel())
            terms["depth"] = config.loss.depth_weight * depth
        if noisy:
            logits, anchors = out.logits[:, :, count:], out.anchors[:, :, count:]
            later = out.noisy or noisy[0]
            first = denoiser.losses(logits[:1], anchors[:1], noisy[0], *known, truth.objects)
            others = denoiser.losses(logits[1:], anchors[1:], later, *known, truth.objects)
            terms["denoising_class"], terms["denoising_box"] = first + others
            old = denoiser.kept(
                later._replace(features=out.features[:, count:], anchors=anchors[-1])
            )
        return terms, (self._remember(memory, out)[0], old)

    def maps(self, images: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """(B × cameras, C, H, W) for each stride."""
        with computing_in(dtype, images):
            return self.pyramid(self.backbone(images.flatten(0, 1).to(dtype).permute(0, 3, 1, 2)))

    def _pyramid(self, maps: list[Tensor], views: Views) -> Pyramid:
        return Pyramid.of([level.unflatten(0, views.images.shape[:2]) for level in maps])

    def _remember(self, memory: Memory, out: Outputs) -> tuple[Memory, Tensor]:
        last = out.features, out.anchors[-1], out.logits[-1]
        features, anchors, logits = (values[:, : self.config.queries] for values in last)
        return memory.updated(features, anchors, logits, self.config.memory)

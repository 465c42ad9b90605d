"""The decoder: queries that read the images, each other and the past, and refine their boxes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from boxwright.models.layers import LayerNorm, Linear
from boxwright.models.sparsedrive.aggregation import DeformableAggregation
from boxwright.models.sparsedrive.config import SparseDriveConfig
from boxwright.models.sparsedrive.denoising import Noisy, visibility, with_remembered
from boxwright.models.sparsedrive.layers import (
    Attention,
    Embedding,
    FeedForward,
    Refinement,
    xavier,
)
from boxwright.models.sparsedrive.memory import Memory, either
from boxwright.models.sparsedrive.priors import spread
from boxwright.ops.aggregation import Pyramid


class Outputs(NamedTuple):
    """The ordinary queries are followed by any noisy ones. Only training gives every layer."""

    logits: Tensor  # (layers, B, T, classes)
    anchors: Tensor  # (layers, B, T, 11)
    quality: Tensor  # (layers, B, T, 2)
    features: Tensor  # (B, T, C) of the last layer
    noisy: Noisy | None  # the noisy queries once the remembered groups have joined them


class Layer(nn.Module):
    def __init__(self, config: SparseDriveConfig, attends: bool) -> None:
        super().__init__()
        head = config.head
        channels = config.channels
        levels = len(config.strides)
        if attends:
            self.temporal = Attention(2 * channels, head.heads, head.dropout)
            self.mutual = Attention(2 * channels, head.heads, head.dropout)
            self.norm = LayerNorm(channels)
        self.aggregation = DeformableAggregation(
            channels, levels, head.groups, head.learned_points, head.sample_dropout, head.polar
        )
        self.feed_forward = FeedForward(channels, head.dropout)
        self.refinement = Refinement(channels, len(config.classes), head.polar)


class Head(nn.Module):
    def __init__(self, config: SparseDriveConfig) -> None:
        super().__init__()
        self.config, channels = config, config.channels
        centres = torch.tensor(spread(config.queries, config.range)).float()
        others = torch.tensor([1.0, 1, 1, 1, 0, 0, 0, 0]).expand(config.queries, -1)
        self.anchors = nn.Parameter(torch.cat([centres, others], 1))
        self.embedding = Embedding(channels, config.head.embedding_depth, config.head.polar)
        self.widen = xavier(Linear(channels, 2 * channels, bias=False))
        self.narrow = xavier(Linear(2 * channels, channels, bias=False))
        self.layers = nn.ModuleList(Layer(config, k > 0) for k in range(config.head.layers))

    def forward(
        self,
        pyramid: Pyramid,
        image_from_lidar: Tensor,
        memory: Memory,
        interval: Tensor,
        dtype: torch.dtype,
        noisy: tuple[Noisy, Noisy] | None = None,
        every_layer: bool = False,
    ) -> Outputs:
        """`memory` has been recalled. `noisy` is the fresh groups and the recalled ones."""
        config, joined = self.config, None
        anchors = self.anchors.expand(len(interval), -1, -1)
        anchors = torch.cat([anchors, noisy[0].anchors], 1) if noisy else anchors
        features = anchors.new_zeros(*anchors.shape[:2], config.channels, dtype=dtype)
        results: list[tuple[Tensor, Tensor, Tensor]] = []
        masks: tuple[Tensor, Tensor | None] | None = None
        for number, layer in enumerate(self.layers, start=1):
            assert isinstance(layer, Layer)
            embeddings = self.embedding(anchors, dtype)
            if masks:
                features = self._attend(layer, features, embeddings, memory, masks)
            images = pyramid, image_from_lidar, config.image_size
            features = layer.feed_forward(layer.aggregation(features, embeddings, anchors, *images))
            refinement, located = layer.refinement, features + embeddings
            anchors = refinement(located, anchors, interval)
            if every_layer or number == len(self.layers):
                results.append((refinement.logits(features), anchors, refinement.quality(located)))
            if number == 1 and len(self.layers) > 1:
                logits = results[0][0] if results else refinement.logits(features)
                features, anchors, joined = self._merge(features, anchors, logits, memory, noisy)
                masks = self._masks(memory, joined, dtype)
        logits, anchors, quality = map(torch.stack, zip(*results, strict=True))
        return Outputs(logits, anchors, quality, features, joined)

    def _merge(
        self,
        features: Tensor,
        anchors: Tensor,
        logits: Tensor,
        memory: Memory,
        noisy: tuple[Noisy, Noisy] | None,
    ) -> tuple[Tensor, Tensor, Noisy | None]:
        count = self.config.queries
        merged = memory.merged(features[:, :count], anchors[:, :count], logits[:, :count])
        if not noisy:
            return *merged, None
        fresh = noisy[0]._replace(features=features[:, count:], anchors=anchors[:, count:])
        joined = with_remembered(fresh, noisy[1], memory.valid)
        return torch.cat([merged[0], joined[0]], 1), torch.cat([merged[1], joined[1]], 1), joined

    def _masks(
        self, memory: Memory, noisy: Noisy | None, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        """What is added to the logits of the temporal attention, and of the mutual one."""
        config = self.config
        real = noisy.real if noisy else memory.valid[:, None][:, :0]
        places = torch.arange(config.queries + real.shape[1], device=real.device)
        mutual = visibility(config.queries, real, 2 * config.denoising.labels) if noisy else None
        remembers = (memory.valid & (config.memory.size > 0))[:, None, None]
        forgets = ~remembers if mutual is None else ~remembers & mutual
        temporal = (remembers & (places < config.memory.size)) | forgets

        def additive(allowed: Tensor) -> Tensor:
            return torch.where(allowed, 0.0, -torch.inf).to(dtype)[:, None]

        return additive(temporal), None if mutual is None else additive(mutual)

    def _attend(
        self,
        layer: Layer,
        features: Tensor,
        embeddings: Tensor,
        memory: Memory,
        masks: tuple[Tensor, Tensor | None],
    ) -> Tensor:
        """Features and embeddings go side by side. With no memory, queries read each other."""
        queries = torch.cat([features, embeddings], -1)
        size = self.config.memory.size
        old = memory.features.to(features.dtype)
        spare = (0, 0, 0, features.shape[1] - size)
        past = torch.cat([old, embeddings[:, :size]], -1), self.widen(old)
        remembers = memory.valid & (size > 0)
        keys, values = (either(remembers, functional.pad(x, spare), queries) for x in past)
        features = self.narrow(layer.temporal(queries, keys, values, masks[0]))
        queries = torch.cat([features, embeddings], -1)
        return layer.norm(
            self.narrow(layer.mutual(queries, queries, self.widen(features), masks[1]))
        )

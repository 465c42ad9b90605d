"""The baseline: pillar CenterPoint written the usual way, from stock PyTorch layers.

It has the same layers as Boxwright's, with pillars found by `unique`, a dense branch for each
output, and targets drawn box by box.
"""

import math

import torch
from torch import nn


def block(conv):
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels), nn.ReLU(inplace=True))


def conv3(inputs, outputs, stride=1):
    return block(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False))


class PlainCenterPoint(nn.Module):
    def __init__(self, config, fields):
        super().__init__()
        self.grid, neck, head = config.pillar_grid, config.neck, config.head_channels
        self.encoder, self.blocks, self.resamplers = (nn.ModuleList() for _ in range(3))
        inputs, reached = fields + 6, 1
        for width in config.encoder_channels:
            linear = nn.Linear(inputs, width, bias=False)
            self.encoder.append(nn.Sequential(linear, nn.BatchNorm1d(width), nn.ReLU(inplace=True)))
            inputs = 2 * width
        inputs //= 2
        for width, stride, depth in zip(neck.channels, neck.strides, neck.depths, strict=True):
            body = (conv3(width, width) for _ in range(depth))
            self.blocks.append(nn.Sequential(conv3(inputs, width, stride), *body))
            inputs, reached = width, reached * stride
            kind = nn.ConvTranspose2d if reached > config.stride else nn.Conv2d
            k = max(reached // config.stride, config.stride // reached)
            self.resamplers.append(block(kind(width, neck.resampled_channels, k, k, bias=False)))
        self.shared = conv3(len(neck.channels) * neck.resampled_channels, head)
        self.groups = nn.ModuleList(
            nn.ModuleList(
                nn.Sequential(conv3(head, head), nn.Conv2d(head, width, 3, padding=1))
                for width in [len(group), 2, 1, 3, 2]
                + [2] * (config.velocity + config.double_angle)
            )
            for group in config.groups
        )

    def forward(self, clouds):
        """A list of (N, F) clouds -> for each group, its logits and its code maps."""
        points, (rows, columns) = torch.cat(clouds), self.grid.shape
        frame = torch.cat([torch.full_like(c[:, 0], i).long() for i, c in enumerate(clouds)])
        low, size = points.new_tensor(self.grid.low), points.new_tensor(self.grid.cell)
        index = ((points[:, :3] - low) / size).floor().long()
        inside = ((index >= 0) & (index < index.new_tensor([columns, rows, 1]))).all(1)
        points, frame, index = points[inside], frame[inside], index[inside]
        cells, owner = ((frame * rows + index[:, 1]) * columns + index[:, 0]).unique(True, True)

        def pool(x, how):
            table, where = x.new_zeros(len(cells), x.shape[1]), owner[:, None].expand_as(x)
            return table.scatter_reduce(0, where, x, how, include_self=False)

        xyz = points[:, :3]
        x = torch.cat([points, xyz - pool(xyz, "mean")[owner], xyz - low - (index + 0.5) * size], 1)
        for layer in self.encoder[:-1]:
            x = layer(x)
            x = torch.cat([x, pool(x, "amax")[owner]], 1)
        pillars = pool(self.encoder[-1](x), "amax")
        x = pillars.new_zeros(len(clouds) * rows * columns, pillars.shape[1]).index_put_(
            (cells,), pillars
        )
        x = x.view(len(clouds), rows, columns, -1).permute(0, 3, 1, 2)
        return self.dense(x)

    def dense(self, x):
        """From the canvas on, where shapes are fixed."""
        outputs = []
        for layers, resample in zip(self.blocks, self.resamplers, strict=True):
            x = layers(x)
            outputs.append(resample(x))
        x = self.shared(torch.cat(outputs, 1))
        return [(heat(x), torch.cat([b(x) for b in rest], 1)) for heat, *rest in self.groups]


def fold_norms(model):
    for layers in model.modules():
        if isinstance(layers, nn.Sequential) and isinstance(layers[-1], nn.ReLU):
            first, norm, _ = layers
            if isinstance(first, nn.Linear):
                layers[0] = nn.utils.fuse_linear_bn_eval(first, norm)
            else:
                layers[0] = nn.utils.fuse_conv_bn_eval(first, norm, first.transposed)
            layers[1] = nn.Identity()


def loss(outputs, labelled, config):
    """`labelled` holds each frame's `Boxes`."""
    grid, total, first = config.map_grid, 0, 0
    for logits, codes in outputs:
        heat, places, wanted = torch.zeros(logits.shape), [], []
        for frame, boxes in enumerate(labelled):
            for i, (x, y, z, *size, yaw) in enumerate(boxes.geometry.tolist()):
                label = boxes.labels[i] - first
                u, v = (x - grid.low[0]) / grid.cell[0], (y - grid.low[1]) / grid.cell[1]
                if 0 <= label < heat.shape[1] and 0 <= u < grid.shape[1] and 0 <= v < grid.shape[0]:
                    _draw(heat[frame, label], int(u), int(v), *(s / grid.cell[0] for s in size[:2]))
                    places.append((frame, label, int(v), int(u)))
                    code = [u % 1, v % 1, z, *map(math.log, size), math.sin(yaw), math.cos(yaw)]
                    wanted.append(code + (boxes.velocities[i].tolist() if config.velocity else []))
        first += heat.shape[1]
        heat, p = heat.to(logits.device), logits.float().sigmoid().clamp(1e-4, 1 - 1e-4)
        term = -((1 - heat) ** 4 * p**2 * (1 - p).log()).sum()
        if places:
            frame, label, row, column = torch.tensor(places, device=p.device).T
            found, error = (
                p[frame, label, row, column],
                codes[frame, :, row, column] - p.new_tensor(wanted),
            )
            term += (
                config.loss.box_weight * error.abs().sum() - ((1 - found) ** 2 * found.log()).sum()
            )
        total += term / max(len(places), 1)
    return total


def _draw(plane, column, row, length, width):
    sides = 0.1 * (length + width)
    radius = max(2, int(math.sqrt(sides**2 + 0.36 * length * width) - sides))
    top, left = max(row - radius, 0), max(column - radius, 0)
    window = plane[top : row + radius + 1, left : column + radius + 1]
    y, x = (
        torch.arange(len(window))[:, None] + top - row,
        torch.arange(window.shape[1]) + left - column,
    )
    torch.maximum(window, torch.exp(-18 * (x * x + y * y) / (2 * radius + 1) ** 2), out=window)


def decode(outputs, config, nms):
    """Each frame's and group's boxes, with `nms(boxes, scores, threshold)` from a peer."""
    grid, rules, found = config.map_grid, config.decode, []
    for logits, codes in outputs:
        for scores, maps in zip(logits.sigmoid().amax(1).flatten(1), codes.flatten(2), strict=True):
            scores, cells = scores.topk(rules.candidates)
            scores, cells = scores[scores > rules.min_score], cells[scores > rules.min_score]
            code = maps[:, cells]
            x = (cells % grid.shape[1] + code[0]) * grid.cell[0] + grid.low[0]
            y = (cells // grid.shape[1] + code[1]) * grid.cell[1] + grid.low[1]
            boxes = torch.stack([x, y, code[2], *code[3:6].exp(), code[6].atan2(code[7])], 1)
            found.append(boxes[nms(boxes, scores, rules.nms_iou)[: rules.keep]])
    return found

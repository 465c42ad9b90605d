"""CenterPoint's encoder and branches as published: stock layers, dense and unfused.

Each is built from the weights of the fast module that it checks.
"""

import copy

import torch
from torch import nn
from torch.nn import functional


class PlainEncoder(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.layers, self.shape = copy.deepcopy(encoder.layers), encoder.shape

    def forward(self, cells, features):
        frames, real, shape = len(cells), cells >= 0, self.shape
        cells, x = cells[real].long(), features[real][:, :-1]
        for layer in self.layers:
            x = layer.norm(layer.linear(x / layer.units)).relu()
            canvas = x.new_zeros(frames * shape[0] * shape[1], x.shape[1])
            canvas = canvas.scatter_reduce(0, cells[:, None].expand_as(x), x, "amax")
            x = torch.cat([x, canvas[cells]], dim=1)
        return canvas.view(frames, *shape, -1).permute(0, 3, 1, 2)


class PlainBranches(nn.Module):
    def __init__(self, branches, widths):
        super().__init__()
        self.fast, self.widths = copy.deepcopy(branches), widths

    def forward(self, features, cells):
        def kernel(weight):
            return weight.unflatten(1, (3, 3)).permute(0, 3, 1, 2)

        fast, groups = self.fast, []
        hidden = fast.norm(functional.conv2d(features, kernel(fast.hidden), padding=1).flatten(2))
        inputs = iter(hidden.relu().unflatten(2, features.shape[2:]).split(features.shape[1], 1))
        for weights, biases in zip(fast.weight * fast.gain, fast.bias, strict=True):
            branches = zip(weights.split(self.widths), biases.split(self.widths), strict=True)
            maps = [functional.conv2d(next(inputs), kernel(w), b, padding=1) for w, b in branches]
            groups.append(torch.cat(maps, dim=1).flatten(2))
        maps = torch.stack(groups, dim=1)
        return maps.gather(3, cells[:, :, None].expand(-1, -1, maps.shape[2], -1)).mT

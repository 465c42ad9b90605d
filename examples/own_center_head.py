"""`CenterLoss` and `ops` around a bird's-eye network of one's own.

It learns to find blocks of points, and prints how well it finds ones that it has not seen.
"""

import torch
from torch import nn

from boxwright import ops
from boxwright.losses import CenterLoss

SIDE = 24  # metres, and cells
RANGE = [0, 0, -2, SIDE, SIDE, 2]


def scenes(count):
    """Each with one box: maps of how much of each cell it covers, and the boxes (count, 1, 7)."""
    centres = 4 + torch.rand(count, 2) * (SIDE - 8)
    sizes = 2 + 2 * torch.rand(count, 2)
    gaps = (torch.arange(SIDE) + 0.5 - centres[..., None]).abs()
    x, y = (sizes[..., None] / 2 + 0.5 - gaps).clamp(0, 1).unbind(1)
    zero = torch.zeros(count, 1)
    boxes = torch.cat([centres, zero, sizes, zero + 1.5, zero], 1)
    return (y[:, :, None] * x[:, None])[:, None], boxes[:, None]


def main():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.Conv2d(16, 1 + 2 + 3, 3, padding=1)
    )
    criterion = CenterLoss(point_range=RANGE, offset_weight=2, size_weight=2)
    optimiser = torch.optim.Adam(network.parameters(), 0.03)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 300)
    for _ in range(300):
        maps, boxes = scenes(8)
        heat, offset, size = network(maps).split([1, 2, 3], 1)
        terms = criterion(heat, offset, size, boxes, torch.zeros(8, 1, dtype=torch.long))
        optimiser.zero_grad()
        sum(terms.values()).backward()
        optimiser.step()
        schedule.step()

    maps, boxes = scenes(50)
    cells = network(maps).detach().flatten(2)
    peaks = cells[:, 0].argmax(1)
    _, offset, size = cells[torch.arange(50), :, peaks].split([1, 2, 3], 1)
    centres, zero = torch.stack([peaks % SIDE, peaks // SIDE], 1) + offset, torch.zeros(50, 1)
    found = torch.cat([centres, zero, size.exp(), zero], 1)
    overlap = ops.iou_3d(found, boxes[:, 0], aligned=True).mean().item()
    print(f"The mean IoU on new scenes is {overlap:.2f}")
    return overlap


if __name__ == "__main__":
    main()

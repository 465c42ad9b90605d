"""SparseDrive's aggregation, matcher and losses in a small DETR-style model of one's own.

It fits four boxes from random feature maps, and prints how far off it ends.
"""

import torch
from torch import nn

from boxwright.models.sparsedrive import DeformableAggregation, LossConfig, SetLoss, decode, encode

CLASSES = ("car", "fence")


class Detr(nn.Module):
    def __init__(self, queries=12, channels=32):
        super().__init__()
        self.anchors = nn.Parameter(torch.randn(1, queries, 11) + 15 * torch.eye(11)[0])
        self.features = nn.Parameter(torch.randn(1, queries, channels))
        self.embed = nn.Linear(11, channels)
        self.read = DeformableAggregation(channels, levels=2, groups=4, dropout=0)
        self.predict = nn.Linear(2 * channels, len(CLASSES) + 11 + 2)

    def forward(self, maps, image_from_lidar, image_size):
        queries = self.features, self.embed(self.anchors), self.anchors
        read = self.read(*queries, maps, image_from_lidar, image_size)
        logits, steps, quality = self.predict(read).split([len(CLASSES), 11, 2], -1)
        return logits, self.anchors + steps, quality


def main():
    torch.manual_seed(0)
    maps = [torch.randn(1, 1, 32, 16, 32), torch.randn(1, 1, 32, 8, 16)]  # (B, cameras, C, H, W)
    camera = torch.tensor([[[[64.0, -100, 0, 0], [32, 0, -100, 0], [1, 0, 0, 0]]]])
    boxes = torch.tensor([[[10.0 + 3 * k, 2 * k - 3, -1, 4, 2, 1.5, 0.5 * k] for k in range(4)]])
    labels = torch.tensor([[0, 0, 1, 0]])  # pad with -1
    targets = encode(boxes)  # with no velocities here, none are trained

    model, criterion = Detr(), SetLoss(CLASSES, LossConfig(no_front=("fence",)))
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 200)
    for _ in range(200):
        logits, anchors, quality = model(maps, camera, (128, 64))
        optimiser.zero_grad()
        sum(criterion(logits, anchors, quality, labels, targets).values()).backward()
        optimiser.step()
        schedule.step()

    queries = criterion.matcher(logits, anchors, labels, targets)[0]
    error = (decode(anchors[0, queries])[:, :3] - boxes[0, :, :3]).abs().max().item()
    print(f"The worst centre is {error:.2f} m off")
    return error


if __name__ == "__main__":
    main()

"""The zoo's networks that no common library ships in a form that exports, written from their papers. It needs torch."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn import functional

if TYPE_CHECKING:  # torch may be absent where types are checked
    Module = object
else:
    Module = nn.Module


def _mlp(inputs: int, outputs: int) -> Any:
    return nn.Sequential(nn.Linear(inputs, outputs), nn.ReLU(), nn.Linear(outputs, outputs))


def _pick(points: Any, indices: Any) -> Any:
    """For each cloud in the batch, its rows at `indices`."""
    return points[torch.arange(points.shape[0]).view(-1, *[1] * (indices.dim() - 1)), indices]


def _squared_distances(a: Any, b: Any) -> Any:
    return (a[:, :, None] - b[:, None]).square().sum(-1)


class PointNet2(Module):
    """Farthest point sampling, a ball query, and features interpolated back from the three nearest centres."""

    def __init__(self) -> None:
        super().__init__()
        self.local, self.head = _mlp(3, 16), _mlp(19, 8)

    def forward(self, points: Any) -> Any:
        count = points.shape[1]
        nearest, chosen = torch.full_like(points[..., 0], 1e10), [torch.zeros_like(points[:, 0, 0], dtype=torch.long)]
        for _ in range(7):
            nearest = torch.minimum(nearest, (points - _pick(points, chosen[-1])[:, None]).square().sum(-1))
            chosen.append(nearest.argmax(-1))
        centres = _pick(points, torch.stack(chosen, 1))
        members = torch.arange(count).repeat(points.shape[0], len(chosen), 1)
        members[_squared_distances(centres, points) > 0.1] = count
        members = members.sort(-1).values[..., :16]
        members = torch.where(members == count, members[..., :1], members)
        features = self.local(_pick(points, members) - centres[:, :, None]).max(2).values
        distances, indices = _squared_distances(points, centres).sort(-1)
        weights = functional.normalize(1 / distances[..., :3].clamp(min=1e-8), p=1, dim=-1)
        return self.head(torch.cat([points, (_pick(features, indices[..., :3]) * weights[..., None]).sum(2)], -1))


class Dgcnn(Module):
    """Edge convolutions over each point's nearest neighbours, which are found anew in each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.edges, self.head = nn.ModuleList([_mlp(6, 16), _mlp(32, 16)]), _mlp(32, 8)

    def forward(self, points: Any) -> Any:
        for layer in self.edges:
            neighbours = _pick(points, torch.cdist(points, points).topk(8, largest=False).indices)
            own = points[:, :, None].expand_as(neighbours)
            points = layer(torch.cat([neighbours - own, own], -1)).max(2).values
        channels = points.transpose(1, 2)
        return self.head(torch.cat([channels.amax(2), functional.adaptive_avg_pool1d(channels, 1).flatten(1)], 1))


class SuperPoint(Module):
    """The local maxima of a score map above a threshold, the best 50 of them, and descriptors sampled there."""

    def __init__(self) -> None:
        super().__init__()
        self.encode = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.MaxPool2d(8))
        self.score, self.describe = nn.Conv2d(8, 65, 1), nn.Conv2d(8, 32, 1)

    def forward(self, image: Any) -> Any:
        features = self.encode(image)
        scores = functional.pixel_shuffle(self.score(features).softmax(1)[:, :-1], 8)
        scores = torch.where(scores == functional.max_pool2d(scores, 9, 1, 4), scores, 0)[0, 0]
        scores[:4], scores[:, :4], scores[-4:], scores[:, -4:] = -1, -1, -1, -1
        rows, columns = torch.where(scores > 0.005)
        count = rows.shape[0]  # a tensor while it is traced
        best = scores[rows, columns].topk(count.clamp(max=50) if torch.is_tensor(count) else torch.sym_min(count, 50))
        x, y = columns[best.indices].float(), rows[best.indices].float()
        grid = torch.stack([x / scores.shape[1], y / scores.shape[0]], -1)[None, None] * 2 - 1
        sampled = functional.grid_sample(self.describe(features), grid, align_corners=True)
        return torch.stack([x, y], -1), best.values, functional.normalize(sampled[0, :, 0].T, dim=-1)


class PwcNet(Module):
    """From coarse to fine: warp the second image's features by the flow so far, correlate, and refine."""

    def __init__(self) -> None:
        super().__init__()
        self.pyramid = nn.ModuleList(nn.Conv2d(channels, 8, 3, 2, 1) for channels in (3, 8, 8))
        self.estimate, self.up = nn.Conv2d(9 + 8, 2, 3, padding=1), nn.ConvTranspose2d(2, 2, 4, 2, 1)

    def forward(self, image1: Any, image2: Any) -> Any:
        levels = [(image1, image2)]
        for layer in self.pyramid:
            levels.append((functional.leaky_relu(layer(levels[-1][0])), functional.leaky_relu(layer(levels[-1][1]))))
        flow = torch.zeros_like(levels[-1][0][:, :2])
        for first, second in levels[:0:-1]:
            batch, channels, height, width = first.shape
            y, x = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
            grid = torch.stack([x, y]).float() + flow
            grid[:, 0] = 2 * grid[:, 0] / (width - 1) - 1
            grid[:, 1] = 2 * grid[:, 1] / (height - 1) - 1
            warped = functional.grid_sample(second, grid.permute(0, 2, 3, 1), align_corners=True)
            window = functional.unfold(warped, 3, padding=1).view(batch, channels, 9, height, width)
            flow = self.up(flow + self.estimate(torch.cat([(first[:, :, None] * window).mean(1), first], 1)))
        return flow

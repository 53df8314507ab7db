"""Metric losses: on neighbours, which need no labels, and METCC's on labels."""

import torch
from torch import Tensor
from torch.nn import functional


def neighbour_loss(
    anchors: Tensor, positives: Tensor, groups: Tensor, temperatures: dict[float, float]
) -> Tensor:
    """InfoNCE. Negatives share the positive's group, so that telling groups apart earns nothing."""
    similarity = torch.addmm((groups[:, None] != groups).to(anchors.dtype), anchors, positives.T, beta=-9)
    terms = [
        -weight * (similarity / heat).log_softmax(dim=1).diagonal().mean()
        for heat, weight in temperatures.items()
    ]
    return torch.stack(terms).sum()


def label_loss(codes: Tensor, kind: str | None, margin: float) -> Tensor:
    """`codes` holds anchors, rows of their labels and rows of other labels, a third each."""
    anchors, positives, negatives = codes.chunk(3)
    near, far = (functional.pairwise_distance(anchors, other) for other in (positives, negatives))
    if kind == "contrastive":
        return (near.square() + functional.relu(margin - far).square()).mean()
    return functional.relu(margin + near - far).mean()

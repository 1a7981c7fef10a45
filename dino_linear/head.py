"""The head, which turns features into logits, and the standardising that lets one rate suit it."""

from __future__ import annotations

import copy
from argparse import Namespace

import torch
from torch import Tensor, nn

from flags import UsageError


def linear_head(width: int, outputs: int, seed: int) -> nn.Linear:
    """It starts as DINO's does: with small random weights, and no bias."""
    head, draws = nn.Linear(width, outputs), torch.Generator().manual_seed(seed)
    head.weight.data = 0.01 * torch.randn(outputs, width, generator=draws)
    head.bias.data.zero_()
    return head


class Standardised(nn.Module):
    """A head that sees each feature with mean 0, and with a deviation near 1."""

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, head: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("feature_mean", mean)
        self.register_buffer("feature_std", std)

    def forward(self, features: Tensor) -> Tensor:
        return self.head((features - self.feature_mean) / self.feature_std)


def choose_recipe(
    head: nn.Module, mean: Tensor, variance: Tensor, args: Namespace
) -> tuple[nn.Module, float]:
    """The head to train and its learning rate, from the statistics of the training features.

    The rate that suits a head depends on the size of its features, so we standardise them. Then
    0.5 / epochs does well for ViTs and for convolutional networks, with few images or with many.
    """
    variance = variance + 1e-12
    if args.augment:  # crops have other statistics, so they stay raw, and need a lower top rate
        return head, 0.5 / max(args.epochs, 25) / (variance + mean**2).mean().item()
    # A feature that hardly varies would become loud noise, so each variance is drawn to their mean.
    std = variance.lerp(variance.mean(), 0.25).sqrt()
    return Standardised(head, mean, std), 0.5 / max(args.epochs, 5)


@torch.no_grad()
def folded(head: nn.Module) -> nn.Module:
    """The head as it is scored and saved. Standardising and a linear layer make one linear layer.

    W (x - mean) / std + b  =  (W / std) x + (b - (W / std) mean)
    """
    if not isinstance(head, Standardised):
        return head
    if type(head.head) is not nn.Linear or head.head.bias is None:
        return head
    linear = copy.deepcopy(head.head)
    linear.weight.div_(head.feature_std)
    linear.bias.sub_(linear.weight @ head.feature_mean)
    return linear


def load_head(head: nn.Module, width: int, weights: dict[str, Tensor]) -> nn.Module:
    """`head` with these saved weights, and Standardised if they were."""
    if "feature_mean" in weights:
        head = Standardised(head, torch.zeros(width), torch.ones(width))
    try:
        head.load_state_dict(weights)
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].strip()[:200]
        raise UsageError(
            f"the saved head does not fit create_head's, on {width} features: {cause}\n"
            "Check --pretrained_weights, --n_last_blocks and --patch-mean."
        ) from error
    return head.eval()

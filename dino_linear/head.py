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
    """A head that sees the features centred, and scaled to a deviation of about 1."""

    feature_mean: Tensor
    feature_std: Tensor

    def __init__(self, head: nn.Module, mean: Tensor, std: Tensor) -> None:
        super().__init__()
        self.head = head
        self.register_buffer("feature_mean", mean)
        self.register_buffer("feature_std", std)

    def forward(self, features: Tensor) -> Tensor:
        return self.head((features - self.feature_mean) / self.feature_std)


def standardise_and_choose_lr(
    head: nn.Module, mean: Tensor, variance: Tensor, args: Namespace
) -> tuple[nn.Module, float]:
    """The head to train and its learning rate, from the statistics of the training features.

    The rate that suits a head depends on the size of its features, so we standardise them. Then
    one rate does well for ViTs and for convolutional networks. A longer run needs a lower one, or
    it grows too sure of itself.
    """
    rate, variance = 0.7 / args.epochs, variance + 1e-12
    if args.augment:  # crops have other statistics, so they stay raw, and the rate is scaled
        return head, min(rate, 0.02) / (variance + mean**2).mean().item()
    # By its own variance alone, a feature that hardly varies would become loud noise.
    std = (0.25 * variance + 0.75 * variance.mean()).sqrt()
    return Standardised(head, mean, std), min(rate, 0.1)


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

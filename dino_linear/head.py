"""The head, which turns features into logits, and the standardisation of its input."""

from __future__ import annotations

import copy
from argparse import Namespace

import torch
from torch import Tensor, nn

from flags import UsageError


def linear_head(width: int, outputs: int, seed: int) -> nn.Linear:
    """Initialised as in DINO: with small random weights, and a bias of zero."""
    head, draws = nn.Linear(width, outputs), torch.Generator().manual_seed(seed)
    head.weight.data = 0.01 * torch.randn(outputs, width, generator=draws)
    head.bias.data.zero_()
    return head


class Standardised(nn.Module):
    """A head that sees the features centred, and scaled to a standard deviation of about 1."""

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

    The best rate depends on the scale of the features, so we standardise them. Then one rate does
    well for ViTs and for convolutional networks. A longer run needs a lower one, or the head
    becomes overconfident. Validation plays no part in the choice, so its score stays unbiased.
    """
    rate, variance = 0.7 / args.epochs, variance + 1e-12
    if args.augment:  # random crops have other statistics, so keep them raw and scale the rate
        return head, min(rate, 0.02) / (variance + mean**2).mean().item()
    # Blend in the mean variance. Dividing a nearly constant feature by its own standard deviation
    # would only amplify its noise.
    std = (0.25 * variance + 0.75 * variance.mean()).sqrt()
    return Standardised(head, mean, std), min(rate, 0.1)


@torch.no_grad()
def folded(head: nn.Module) -> nn.Module:
    """Merge the standardisation into a linear head, so that the saved head takes raw features.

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
    """Load saved weights into `head`, wrapped in Standardised if they include its statistics."""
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

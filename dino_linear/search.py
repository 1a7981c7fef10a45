"""Choose the head's learning rate by cross-validation on the training set's cached features.

The validation set has no say, so its score stays honest. Nothing here is saved but the choice.
All that is random follows from the images' own bytes, so that one more image changes little.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common.meters import progress, say

import harness
from data import image_weights
from features import FeatureSet
from flags import Config
from plumbing import UsageError
from start import first_head

DINO_RATES = (0.00003, 0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1)
OTHER_RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)  # pooled features are shorter vectors
FOLDS = 5
MAX_CLASSES, MAX_IMAGES = 40, 4000  # a larger training set is sampled
DOUBT = 0.5  # this many of the held-out images are taken to have a random label


class Recipe(NamedTuple):
    """The functions of train.py that say how a head is trained."""

    create_optimizer: Callable[[nn.Linear], Optimizer]
    losses: Callable[[Tensor, Tensor], Tensor]
    learning_rate: Callable[[Config, int, int], float]


def choose_learning_rate(
    train: FeatureSet, rates: Sequence[float], recipe: Recipe, args: Config
) -> float:
    """Print each rate's score on held-out images, and return the best rate."""
    features, labels, indices = train.take(sample(train))
    labels, digests = labels.unique(return_inverse=True)[1], train.digests[indices]
    classes = int(labels.max()) + 1
    if args.num_labels and classes < args.num_labels:
        check_loss_ignores_numbering(recipe.losses, classes, train.device)
    folds = deal_folds(labels.cpu(), digests).to(train.device)
    held = folds >= 0
    if not held.any():
        raise UsageError("no class has an image to spare for choosing a learning rate; give --lr")

    losses, accuracies = [], []
    weights = image_weights(labels[held].cpu(), args.balance_classes)
    for rate in progress(rates, "trying learning rate", len(rates)):
        logits = cross_validate(features, labels, folds, digests, recipe, replace(args, lr=rate))
        logits, answers = logits[held].cpu(), labels[held].cpu()
        losses.append(held_out_losses(logits, answers, weights))
        accuracies.append(100 * (logits.argmax(1) == answers).float().mean())
    best = best_rate(torch.stack(losses))

    say(f"--lr      on {int(held.sum()):,} training images, each held out in one of {FOLDS} folds")
    for number, (rate, loss, accuracy) in enumerate(zip(rates, losses, accuracies)):
        mark = "  <- chosen" if number == best else ""
        say(f"{rate:<8g}  loss {loss.mean():.4f}  top-1 {accuracy:.2f}%{mark}")
    if best != int(torch.stack(losses).mean(1).nan_to_num(math.inf).argmin()):
        say("note: a higher learning rate had a lower loss, but by less than the noise")
    if best in (0, len(rates) - 1):
        say("warning: the best learning rate is at the edge of the table; try an --lr beyond it")
    return rates[best]


def check_loss_ignores_numbering(
    losses: Callable[[Tensor, Tensor], Tensor], classes: int, device: torch.device
) -> None:
    """The search numbers its classes anew, which would mislead a loss with a weight per class."""
    logits, labels = torch.eye(classes, device=device), torch.arange(classes, device=device)
    with suppress(IndexError, RuntimeError):
        all_right = losses(logits, labels)  # so no class should differ from another
        if torch.allclose(all_right, all_right[0]):
            return
    raise UsageError(
        "compute_losses tells classes apart, but the search for a learning rate takes only "
        f"{classes} of them; give --lr"
    )


def sample(train: FeatureSet) -> Tensor:
    """The indices of the images to search on: of evenly spaced classes, the lowest digests."""
    readable = train.readable()
    readable = readable[train.digests[readable].argsort(stable=True)]
    labels = train.labels[readable]
    classes = labels.unique()
    classes = classes[:: math.ceil(len(classes) / MAX_CLASSES)]
    members = [readable[labels == label] for label in classes]
    is_small = sum(map(len, members)) <= MAX_IMAGES
    return torch.cat([each if is_small else each[: MAX_IMAGES // len(classes)] for each in members])


def deal_folds(labels: Tensor, digests: Tensor) -> Tensor:
    """The fold that holds each image out. An image that is alone in its class has none: -1."""
    folds, class_sizes = digests % FOLDS, labels.bincount()[labels]
    cells = labels * FOLDS + folds
    # If all of a small class fell into one fold, that fold's head would never learn the class.
    crowded = cells.bincount()[cells] == class_sizes
    folds = torch.where(crowded, torch.arange(len(labels)) % FOLDS, folds)
    return folds.masked_fill(class_sizes == 1, -1)


def cross_validate(
    features: Tensor, labels: Tensor, folds: Tensor, digests: Tensor, recipe: Recipe, args: Config
) -> Tensor:
    """Each image's logits, from a head that was trained as the run's will be, without its fold.

    The folds' heads stand side by side in one layer, so that they share a matrix product.
    """
    count, classes, device = len(labels), int(labels.max()) + 1, features.device
    heads = first_head(replace(args, num_labels=FOLDS * classes), features.shape[1]).to(device)
    optimizer = recipe.create_optimizer(heads)
    harness.adopt_optimizer(optimizer, heads, peak=optimizer.param_groups[0]["lr"])
    learns = folds[:, None] != torch.arange(FOLDS, device=device)  # (N, folds)
    weights = learns * image_weights(labels.cpu(), args.balance_classes).to(device)[:, None]
    weights /= min(args.global_batch_size, count)

    steps_per_epoch = math.ceil(count / args.global_batch_size)
    for epoch in range(args.epochs):
        batches = shuffled(digests, epoch).to(device).split(args.global_batch_size)
        for step, batch in enumerate(batches, epoch * steps_per_epoch):
            harness.set_learning_rate(optimizer, recipe.learning_rate(args, step, steps_per_epoch))
            logits = heads(features.index_select(0, batch)).view(-1, classes)
            losses = recipe.losses(logits, labels[batch].repeat_interleave(FOLDS))
            optimizer.zero_grad()
            (losses * weights[batch].flatten()).sum().backward()
            optimizer.step()
    logits = heads(features).detach().view(count, FOLDS, classes)
    return logits[torch.arange(count, device=device), folds]


def shuffled(digests: Tensor, epoch: int) -> Tensor:
    """An order in which a new image leaves the others' as it is, unlike a random permutation."""
    odd = np.random.default_rng(epoch).integers(2**63) | 1
    return torch.from_numpy(np.argsort(digests.numpy() * odd, kind="stable"))  # it wraps around


def held_out_losses(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Each image's weighted cross-entropy. Accuracy on few images is too coarse to rank by.

    If a few images are all right, their loss falls as far as the learning rate rises, while the
    head grows sure of its mistakes elsewhere. Label smoothing charges it for such a mistake, and
    fades as the images grow in number.
    """
    effective_count = len(weights) ** 2 / weights.square().sum().item()
    smoothing = DOUBT / effective_count
    return weights * F.cross_entropy(logits, labels, reduction="none", label_smoothing=smoothing)


def best_rate(losses: Tensor) -> int:
    """The lowest rate whose losses (rates, N) are within a standard error of the best rate's.

    Near the best, neighbouring rates differ by less than the noise, which must not decide.
    """
    means = losses.mean(1).nan_to_num(math.inf, math.inf)
    best = int(means.argmin())
    errors = (losses - losses[best]).std(1, correction=0) / math.sqrt(losses.shape[1])
    return next((low for low in range(best) if means[low] <= means[best] + errors[low]), best)

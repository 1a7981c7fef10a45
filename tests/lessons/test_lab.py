"""Each grader of the lab fails on the gap and on the usual mistakes, and passes on the solution."""

import inspect
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from lab import exercises, solutions
from lab import test_exercises as graders

GRADERS = {name[7:]: grader for name, grader in vars(graders).items() if name.startswith("test_")}


def passing_on_the_total(gradient, ranks, send, receive):
    for _ in range(ranks - 1):
        send(gradient)
        gradient = gradient + receive()
    return gradient / ranks


def sampler_seeded_by(seed_of):
    def shard_for_step(step, count, batch_size, rank, ranks):
        epoch, position = divmod(step, math.ceil(count / batch_size))
        draws = torch.Generator().manual_seed(seed_of(epoch, step, rank))
        batch = torch.randperm(count, generator=draws).split(batch_size)[position]
        return batch[rank::ranks].tolist()

    return shard_for_step


def cosine_from_step_0(step, peak, warmup_steps, total_steps):
    if step < warmup_steps:
        return peak * (step + 1) / warmup_steps
    return peak * (1 + math.cos(math.pi * step / total_steps)) / 2


def warm_up_from_zero(step, peak, warmup_steps, total_steps):
    if step < warmup_steps:
        return peak * step / warmup_steps
    return solutions.learning_rate(step, peak, warmup_steps, total_steps)


def by_dot_product(queries, features, labels, k):
    return F.one_hot(labels[(queries @ features.T).topk(k).indices]).sum(1).argmax(1)


def pytorchs_step(weight, gradient, velocity, lr, momentum):
    velocity = momentum * velocity + gradient
    return weight - lr * (gradient + momentum * velocity), velocity


MISTAKES = [
    ("average_over_ranks", passing_on_the_total, "rank 0 of 3"),
    ("shard_for_step", sampler_seeded_by(lambda epoch, step, rank: 0), "same order"),
    ("shard_for_step", sampler_seeded_by(lambda epoch, step, rank: step), "exactly once"),
    ("shard_for_step", sampler_seeded_by(lambda epoch, step, rank: epoch + rank), "2 ranks"),
    ("learning_rate", cosine_from_step_0, "after the warm-up"),
    ("learning_rate", warm_up_from_zero, "above zero"),
    ("nearest_neighbours", by_dot_product, "length 1"),
    ("caffe2_step", pytorchs_step, "until the learning rate fell"),
]


@pytest.mark.parametrize("name", GRADERS)
def test_a_grader_fails_on_the_gap_and_passes_on_the_solution(name):
    assert inspect.signature(getattr(exercises, name)) == inspect.signature(
        getattr(solutions, name)
    )
    with pytest.raises(NotImplementedError):
        GRADERS[name](exercises)
    GRADERS[name](solutions)


@pytest.mark.parametrize(("name", "mistake", "hint"), MISTAKES)
def test_a_grader_fails_on_a_usual_mistake_with_a_hint(name, mistake, hint):
    with pytest.raises(AssertionError, match=hint):
        GRADERS[name](SimpleNamespace(**{name: mistake}))


def test_every_exercise_has_a_grader_and_a_mistake():
    gaps = {name for name, _ in inspect.getmembers(exercises, inspect.isfunction)}
    assert len(gaps) == 5 and gaps == set(GRADERS) == {name for name, _, _ in MISTAKES}

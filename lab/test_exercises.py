"""The graders of exercises.py. Each compares your function with an answer found in another way."""

from concurrent.futures import ThreadPoolExecutor
from queue import Empty, Queue

import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR

from lab import exercises


@pytest.fixture
def work():
    return exercises


def in_a_ring(function, gradients):
    """Run a thread for each rank, and return what each one's `function` returns."""
    ranks = len(gradients)
    inboxes = [Queue() for _ in range(ranks)]

    def run(rank):
        def send(tensor):
            inboxes[(rank + 1) % ranks].put(tensor.clone())

        def receive():
            try:
                return inboxes[rank].get(timeout=2)
            except Empty:
                pytest.fail(f"rank {rank} waits for a tensor that nobody has sent")

        return function(gradients[rank], ranks, send, receive)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def test_1_average_over_ranks(work):
    torch.manual_seed(0)
    weight, inputs = torch.randn(5, requires_grad=True), torch.randn(12, 5)

    def gradient(batch):
        return torch.autograd.grad((batch @ weight).square().mean(), weight)[0]

    for ranks in (1, 2, 3, 4):
        shards = [gradient(shard) for shard in inputs.chunk(ranks)]
        for rank, mean in enumerate(in_a_ring(work.average_over_ranks, shards)):
            assert torch.allclose(mean, gradient(inputs), atol=1e-5), (
                f"rank {rank} of {ranks} does not get the gradient of the whole batch. "
                "Does each rank's gradient count exactly once, and do you divide?"
            )


def test_2_shard_for_step(work):
    count, batch_size, steps_per_epoch = 23, 6, 4

    def batch(step, ranks):
        shards = [work.shard_for_step(step, count, batch_size, r, ranks) for r in range(ranks)]
        assert max(map(len, shards)) - min(map(len, shards)) <= 1, "the shards are uneven"
        return sorted(int(index) for shard in shards for index in shard)

    batches = [batch(step, ranks=1) for step in range(2 * steps_per_epoch)]
    first, second = batches[:steps_per_epoch], batches[steps_per_epoch:]
    for epoch in (first, second):
        assert list(map(len, epoch)) == [6, 6, 6, 5], "only the last batch may be short"
        seen = sorted(index for each in epoch for index in each)
        assert seen == list(range(count)), "an epoch must take each image exactly once"
    assert first != second, "both epochs have the same order. What goes into your seed?"
    for step, ranks in (6, 1), (1, 2), (7, 3), (2, 4):
        assert batch(step, ranks) == batches[step], (
            f"resumed at step {step} with {ranks} ranks, the batch has other images. "
            "Do all ranks, and all calls, draw the same order for an epoch?"
        )


def test_3_learning_rate(work):
    peak, warmup, total = 0.4, 5, 20
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    rise = LinearLR(optimizer, start_factor=1 / warmup, total_iters=warmup - 1)
    schedule = SequentialLR(
        optimizer, [rise, CosineAnnealingLR(optimizer, total - warmup)], [warmup]
    )
    for step in range(total):
        hint = (
            "Is step 0 above zero?" if step < warmup else "Does the cosine start after the warm-up?"
        )
        expected = schedule.get_last_lr()[0]
        assert work.learning_rate(step, peak, warmup, total) == pytest.approx(expected), (
            f"step {step} differs from PyTorch's schedulers. {hint}"
        )
        optimizer.step()
        schedule.step()


def test_4_nearest_neighbours(work):
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    lengths = 10 * torch.rand(90, 1)
    features = lengths * (torch.eye(8)[labels] + torch.randn(90, 8))
    queries = torch.randn(40, 8)
    for k in (1, 5):
        expected = KNeighborsClassifier(k, metric="cosine").fit(features, labels).predict(queries)
        assert work.nearest_neighbours(queries, features, labels, k).tolist() == list(expected), (
            f"with k = {k}, the classes differ from scikit-learn's. "
            "A dot product is a cosine only for vectors of length 1."
        )


def test_5_caffe2_step(work):
    torch.manual_seed(0)
    weight, velocity = torch.randn(4), torch.zeros(4)
    # PyTorch's SGD behaves as Caffe2's if the learning rate is moved into the gradient.
    expected = weight.clone()
    optimizer = torch.optim.SGD([expected], lr=1, momentum=0.9, nesterov=True)
    for step, lr in enumerate([0.1, 0.1, 0.1, 0.01, 0.01]):
        gradient = torch.randn(4)
        weight, velocity = work.caffe2_step(weight, gradient.clone(), velocity, lr, 0.9)
        expected.grad = lr * gradient
        optimizer.step()
        hint = "It was right until the learning rate fell." if step == 3 else ""
        assert torch.allclose(weight, expected, atol=1e-6), f"step {step} is not Caffe2's. {hint}"

"""The graders of exercises.py. Each compares your answer with one that is found in another way.

A failure says what is wrong. It adds a hint only if your answer is what a known mistake gives.
"""

import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from queue import Empty, Queue

import pytest
import pytorch_lightning as pl
import torch
from sklearn.metrics import accuracy_score, recall_score
from sklearn.neighbors import KNeighborsClassifier
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.utils.data import DataLoader, TensorDataset

from lab import exercises


@pytest.fixture
def work():
    return exercises


def fail(problem, hint=None):
    pytest.fail(f"{problem}\nHint: {hint}" if hint else problem, pytrace=False)


def is_same(first, second):
    first, second = (torch.as_tensor(each).double() for each in (first, second))
    return first.shape == second.shape and first.allclose(second, atol=1e-5, equal_nan=True)


def check(answer, expected, problem, mistakes):
    """`mistakes` maps each hint to the answer that its mistake would give."""
    if answer is None:
        fail("there is no answer. Is a `return` missing?")
    if not is_same(answer, expected):
        hints = [hint for hint, wrong in mistakes.items() if is_same(answer, wrong)]
        fail(problem, hints[0] if len(hints) == 1 else None)


def in_a_ring(function, gradients, sizes):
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
                fail(f"rank {rank} of {ranks} waits for a tensor that nobody has sent")

        return function(gradients[rank].clone(), sizes[rank], sum(sizes), ranks, send, receive)

    with ThreadPoolExecutor(ranks) as pool:
        return list(pool.map(run, range(ranks)))


def test_1_average_over_ranks(work):
    torch.manual_seed(0)
    weight, batch = torch.randn(5, requires_grad=True), torch.randn(64, 5)

    def gradient(images):
        return torch.autograd.grad((images @ weight).square().mean(), weight)[0]

    for ranks in (3, 5, 2, 1):
        shards = batch.tensor_split(ranks)
        gradients, sizes = torch.stack([gradient(each) for each in shards]), list(map(len, shards))
        mistakes = {
            "the shards differ in size, so a plain mean over ranks is wrong.": gradients.mean(0),
            "this is the sum of the ranks' gradients.": gradients.sum(0),
            "this is a sum over the images, and not their mean.": 64 * gradient(batch),
            "you divide by the ranks as well as by the batch size.": gradient(batch) / ranks,
        }
        for rank, answer in enumerate(in_a_ring(work.average_over_ranks, gradients, sizes)):
            problem = f"rank {rank} of {ranks} does not get the gradient of the whole batch."
            check(answer, gradient(batch), problem, mistakes)


def batch_at(work, step, count, batch_size, ranks=1):
    """The images of all ranks at a step."""
    shards = [work.shard_for_step(step, count, batch_size, rank, ranks) for rank in range(ranks)]
    sizes = [len(shard) for shard in shards]
    if max(sizes) - min(sizes) > 1:
        fail(f"at step {step}, the shards have {sizes} images, which differ by more than one.")
    return sorted(int(index) for shard in shards for index in shard)


def check_epochs(work, count, batch_size):
    """Check four epochs, and return the batches of each."""
    sizes = [len(batch) for batch in torch.arange(count).split(batch_size)]
    epochs = []
    for start in range(0, 4 * len(sizes), len(sizes)):
        batches = [batch_at(work, start + n, count, batch_size) for n in range(len(sizes))]
        for step, (batch, size) in enumerate(zip(batches, sizes), start):
            if len(batch) != size:
                is_extra_step = not batch and step == len(sizes) and count % batch_size == 0
                fail(
                    f"with {count} images in batches of {batch_size}, step {step} must have "
                    f"{size} images, but has {len(batch)}.",
                    is_extra_step and "if the last batch is full, an epoch needs no extra step.",
                )
        if sorted(index for batch in batches for index in batch) != list(range(count)):
            fail(f"the epoch that starts at step {start} does not take each image exactly once.")
        epochs.append(batches)
    return epochs


def pairs_in(batches):
    """The pairs of images that share a batch."""
    return {pair for batch in batches for pair in combinations(batch, 2)}


def in_a_second_process(work, calls):
    """What shard_for_step returns for these arguments in a new Python, as after a resume."""
    code = (
        "import json, runpy, sys\n"
        "sampler = runpy.run_path(sys.argv[1])['shard_for_step']\n"
        "shards = [sorted(map(int, sampler(*call))) for call in json.loads(sys.argv[2])]\n"
        "print(); print(json.dumps(shards))"
    )
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"  # never this process's
    command = [sys.executable, "-c", code, work.__file__, json.dumps(calls)]
    environment = {**os.environ, "PYTHONHASHSEED": hash_seed}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        fail(f"your function fails in a new process that starts at a late step:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def test_2_shard_for_step(work):
    count, batch_size = 239, 6
    epochs = check_epochs(work, count, batch_size)
    batches = [batch for epoch in epochs for batch in epoch]

    # In two random orders, about 2% of the pairs that share a batch in one also do in the other.
    unshuffled = [batch.tolist() for batch in torch.arange(count).split(batch_size)]
    for first, second in combinations([unshuffled, *epochs], 2):
        if first == second and first is not unshuffled:
            fail("two epochs have the same order.", "each epoch needs a seed of its own.")
        if len(pairs_in(first) & pairs_in(second)) > 0.2 * len(pairs_in(first)):
            fail("the order is not a new shuffle: neighbouring images keep sharing a batch.")

    for step, ranks in (45, 1), (1, 2), (39, 3), (2, 4), (79, 4), (119, 7):
        if batch_at(work, step, count, batch_size, ranks) != batches[step]:
            fail(f"asked again for step {step}, with {ranks} ranks, the batch has other images.")

    check_epochs(work, count=24, batch_size=6)  # its last batch is full

    steps = [130, 85, 41, 0]
    resumed = in_a_second_process(work, [(step, count, batch_size, 0, 1) for step in steps])
    if resumed != [batches[step] for step in steps]:
        fail(
            "a second process gets other batches, so a resumed run would skip and repeat images.",
            "the order must follow from the arguments alone. A draw without a seed, a generator "
            "that lives between calls, and hash() of a string all differ in a new process.",
        )


def test_3_learning_rate(work):
    peak, warmup, total = 0.4, 5, 20
    optimizer = torch.optim.SGD([torch.zeros(1)], peak)
    rise = LinearLR(optimizer, start_factor=1 / warmup, total_iters=warmup - 1)
    fall = CosineAnnealingLR(optimizer, total - warmup)
    schedule, expected = SequentialLR(optimizer, [rise, fall], [warmup]), []
    for _ in range(total):
        expected.append(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()

    answers = [work.learning_rate(step, peak, warmup, total) for step in range(total)]
    if None in answers:
        fail(f"there is no answer for step {answers.index(None)}. Is a `return` missing?")
    mistakes = {"step 0 must already be above zero.": peak * torch.arange(warmup) / warmup}
    check(answers[:warmup], expected[:warmup], "the warm-up differs from PyTorch's.", mistakes)

    def cosine(angles):
        return peak * (1 + angles.cos()) / 2

    steps = torch.arange(warmup, total)
    progress = (steps - warmup) / (total - warmup)
    mistakes = {
        "the cosine must start after the warm-up.": cosine(math.pi * steps / total),
        "half a cosine wave spans an angle of pi.": cosine(progress),
        "the cosine has only the steps after the warm-up.": cosine(
            math.pi * (steps - warmup) / total
        ),
        "the cosine runs from 1 to -1, so rescale it.": peak * (math.pi * progress).cos(),
    }
    check(answers[warmup:], expected[warmup:], "the decay differs from PyTorch's.", mistakes)


def balanced_accuracy(labels, logits):
    return recall_score(labels, logits.argmax(1), labels=labels.unique(), average="macro")


@pytest.mark.filterwarnings("ignore")  # Lightning's advice is for real runs
def test_3_validator(work):
    torch.manual_seed(0)
    # With the identity for a model, the "images" are their own logits. Class 3 has no images.
    module = work.Validator(torch.nn.Identity(), num_classes=4)
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    labels = torch.tensor([0] * 30 + [1] * 14 + [2] * 6)
    earlier = []
    for number, skill in enumerate([1.0, 2.0], 1):
        logits = skill * torch.eye(4)[labels] + torch.randn(50, 4)
        loader = DataLoader(TensorDataset(logits, labels), batch_size=16)
        (logged,) = trainer.validate(module, loader, verbose=False) or [{}]
        if "balanced_accuracy" not in logged:
            fail(f'nothing was logged as "balanced_accuracy". The log has {list(logged)}.')

        expected = balanced_accuracy(labels, logits)
        by_batch = sum(len(y) * balanced_accuracy(y, x) for x, y in loader) / 50
        earlier.append(logits)
        so_far = balanced_accuracy(labels.repeat(number), torch.cat(earlier))
        mistakes = {
            "this is the plain accuracy.": accuracy_score(labels, logits.argmax(1)),
            "Lightning has averaged the batches' values. Count, and log once.": by_batch,
            "the counts of the earlier validation are still there.": so_far,
            "a class without images gives 0 / 0.": math.nan,
            "a class without images counts as 0. Leave it out.": expected * 3 / 4,
            "log a share from 0 to 1, and not a percentage.": 100 * expected,
        }
        answer = logged["balanced_accuracy"]
        problem = f"validation {number} logged {answer:.4f}, but scikit-learn gets {expected:.4f}."
        check(answer, expected, problem, mistakes)


def test_4_nearest_neighbours(work):
    torch.manual_seed(0)
    labels = torch.arange(90) % 3
    lengths = 10 * torch.rand(90, 1)
    features = lengths * (torch.eye(8)[labels] + torch.randn(90, 8))
    queries = torch.randn(60, 8)

    def by_scikit_learn(k, metric="cosine", labels=labels):
        return KNeighborsClassifier(k, metric=metric).fit(features, labels).predict(queries)

    for k in (5, 2, 1):
        mistakes = {
            "a dot product is a cosine only for vectors of length 1.": by_scikit_learn(
                k, lambda a, b: 1000 - a @ b
            ),
            "this uses the Euclidean distance.": by_scikit_learn(k, "euclidean"),
            "these are the least similar features.": by_scikit_learn(
                k, lambda a, b: 1 + a @ b / math.sqrt((a @ a) * (b @ b))
            ),
            "only the nearest neighbour has voted.": by_scikit_learn(1),
            "a tie goes to the lowest class.": 2 - by_scikit_learn(k, labels=2 - labels),
        }
        answer = work.nearest_neighbours(queries.clone(), features.clone(), labels.clone(), k)
        problem = f"with k = {k}, the classes differ from scikit-learn's."
        check(answer, by_scikit_learn(k), problem, mistakes)


def test_5_caffe2_step(work):
    torch.manual_seed(0)
    start, gradients = torch.randn(4), torch.randn(5, 4)
    rates = torch.tensor([0.1, 0.1, 0.1, 0.01, 0.01])

    def by_pytorch(inside, outside, nesterov=True):
        """The weights after each step, with factors inside the momentum and outside it."""
        weight, weights = start.clone(), []
        optimizer = torch.optim.SGD([weight], momentum=0.9, nesterov=nesterov)
        for gradient, first, second in zip(gradients, inside, outside):
            weight.grad, optimizer.param_groups[0]["lr"] = first * gradient, float(second)
            optimizer.step()
            weights.append(weight.clone())
        return torch.stack(weights)

    weight, velocity, answers = start.clone(), torch.zeros(4), []
    for gradient, lr in zip(gradients, rates.tolist()):
        weight, velocity = work.caffe2_step(weight, gradient.clone(), velocity, lr, 0.9)
        answers.append(weight.clone())

    ones = torch.ones(5)
    mistakes = {
        "this is PyTorch's SGD. It is right until the learning rate falls.": by_pytorch(
            ones, rates
        ),
        "the learning rate is applied twice.": by_pytorch(rates, rates),
        "this is plain momentum, and not Nesterov's.": by_pytorch(rates, ones, nesterov=False),
    }
    check(torch.stack(answers), by_pytorch(rates, ones), "the steps are not Caffe2's.", mistakes)

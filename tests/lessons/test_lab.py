"""Each grader of the lab passes right answers, and fails wrong ones with their own hint or none."""

import inspect
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

from lab import exercises, solutions
from lab import test_exercises as graders

GRADERS = {name[7:]: grader for name, grader in vars(graders).items() if name.startswith("test_")}

# An answer is solutions.py with some of these pieces replaced.
WEIGHED = "gradient * shard_size / batch_size"
TOTAL = "    return total\n"
STEPS = "math.ceil(count / batch_size)"
ORDER = "torch.randperm(count, generator=torch.Generator().manual_seed(epoch))"
SEED = "manual_seed(epoch)"
SHARD = "batch[rank::ranks]"
PROGRESS = "(step - warmup_steps) / (total_steps - warmup_steps)"
COSINE = "(1 + math.cos(math.pi * progress)) / 2"
RECALLS = "(self.hits / self.images)[self.images > 0]"
LOG = 'self.log("balanced_accuracy", recalls.mean())'
COUNT = "self.images += labels.bincount(minlength=self.num_classes)"
COSINES = "F.normalize(queries, dim=1) @ F.normalize(features, dim=1).T"
VOTE = "return votes.argmax(1)"
UPDATE = "return weight - (change + momentum * velocity), velocity"
GLOBALS = "from torch import Tensor, nn\n"

KEPT_ORDERS = {GLOBALS: f"{GLOBALS}ORDERS = {{}}\nDRAWS = torch.Generator().manual_seed(0)\n"}
LOG_EACH_BATCH = {
    COUNT: f"{COUNT}; self.log('balanced_accuracy', {RECALLS}.mean(), batch_size=len(labels)); "
    "self.on_validation_epoch_start()",
    LOG: "pass",
}
NO_RESET = {
    "self.hits = torch.zeros(": "if hasattr(self, 'hits'): return\n        self.hits = torch.zeros("
}

# For each exercise: the wrong answers, with words of the problem and of the hint, if there is one.
WRONG = {
    "average_over_ranks": {
        "mean of means": ({WEIGHED: "gradient / ranks"}, "whole batch", "differ in size"),
        "no weights": ({WEIGHED: "gradient"}, "whole batch", "sum of the ranks"),
        "no division": ({WEIGHED: "gradient * shard_size"}, "whole batch", "sum over the images"),
        "two divisions": ({TOTAL: "    return total / ranks\n"}, "whole batch", "as well as"),
        "passes on the total": ({"send(passing)": "send(total)"}, "whole batch", None),
        "passes on its own": ({"send(passing)": f"send({WEIGHED})"}, "whole batch", None),
        "a lap too many": ({"range(ranks - 1)": "range(ranks)"}, "whole batch", None),
        "one neighbour": ({"range(ranks - 1)": "range(min(1, ranks - 1))"}, "whole batch", None),
        "never sends": ({"send(passing)": "pass"}, "nobody has sent", None),
        "no return": ({TOTAL: ""}, "`return` missing", None),
    },
    "shard_for_step": {
        "one seed": ({SEED: "manual_seed(0)"}, "same order", "seed of its own"),
        "two seeds": ({SEED: "manual_seed(epoch % 2)"}, "same order", "seed of its own"),
        "seed by step": ({SEED: "manual_seed(step)"}, "exactly once", None),
        "seed by rank": ({SEED: "manual_seed(epoch + rank)"}, "with 2 ranks", None),
        "seed by ranks": ({SEED: "manual_seed(epoch * ranks + ranks)"}, "with 2 ranks", None),
        "no seed": ({ORDER: "torch.randperm(count)"}, "exactly once", None),
        "no shuffle": ({ORDER: "torch.arange(count)"}, "not a new shuffle", None),
        "a rotation": ({ORDER: "torch.arange(count).roll(100 * epoch + 3)"}, "new shuffle", None),
        "one shuffle, rotated": (
            {SEED + ")": "manual_seed(0)).roll(3 * epoch)"},
            "new shuffle",
            None,
        ),
        "drops the last batch": ({STEPS: "count // batch_size"}, "must have 5 images", None),
        "drops the remainder": ({SHARD: f"{SHARD}[: len(batch) // ranks]"}, "with 3 ranks", None),
        "uneven shards": (
            {SHARD: "batch.split(-(-len(batch) // ranks))[:ranks][rank % 3]"},
            "4 ranks",
            None,
        ),
        "the whole batch on each rank": ({SHARD: "batch"}, "with 2 ranks", None),
        "an extra step": ({STEPS: "count // batch_size + 1"}, "but has 0", "no extra step"),
        "an unseeded order in a global": (
            {**KEPT_ORDERS, ORDER: "ORDERS.setdefault((epoch, count), torch.randperm(count))"},
            "second process",
            "arguments alone",
        ),
        "a seeded generator in a global": (
            {
                **KEPT_ORDERS,
                ORDER: "ORDERS.setdefault((epoch, count), torch.randperm(count, generator=DRAWS))",
            },
            "second process",
            "arguments alone",
        ),
        "hash of a string": (
            {SEED: "manual_seed(hash(f'epoch {epoch}'))"},
            "second process",
            "arguments alone",
        ),
    },
    "learning_rate": {
        "from zero": ({"(step + 1)": "step"}, "warm-up differs", "above zero"),
        "no peak in the warm-up": ({"peak * (step + 1)": "(step + 1)"}, "warm-up differs", None),
        "cosine from step 0": ({PROGRESS: "step / total_steps"}, "decay", "must start after"),
        "cosine too long": (
            {"(total_steps - warmup_steps)": "total_steps"},
            "decay",
            "only the steps",
        ),
        "no pi": ({"math.pi * ": ""}, "decay", "angle of pi"),
        "negative rates": ({COSINE: "math.cos(math.pi * progress)"}, "decay", "rescale"),
        "a line": ({COSINE: "(1 - progress)"}, "decay", None),
        "a step early": ({"(step - warmup_steps)": "(step + 1 - warmup_steps)"}, "decay", None),
    },
    "validator": {
        "plain accuracy": (
            {RECALLS: "self.hits.sum() / self.images.sum()"},
            "validation 1",
            "plain",
        ),
        "logs each batch": (LOG_EACH_BATCH, "validation 1", "averaged the batches"),
        "never resets": (NO_RESET, "validation 2", "earlier validation"),
        "divides by zero": ({RECALLS: "self.hits / self.images"}, "logged nan", "0 / 0"),
        "counts an absent class": (
            {RECALLS: "self.hits / self.images.clamp(min=1)"},
            "validation 1",
            "counts as 0",
        ),
        "in percent": ({"recalls.mean()": "100 * recalls.mean()"}, "validation 1", "percentage"),
        "the last batch alone": (
            {"self.hits +=": "self.hits =", "self.images +=": "self.images ="},
            "validation 1",
            None,
        ),
        "returns it": ({LOG: "return recalls.mean()"}, "nothing was logged", None),
    },
    "nearest_neighbours": {
        "dot product": ({COSINES: "queries @ features.T"}, "k = 5", "length 1"),
        "Euclidean": ({COSINES: "-torch.cdist(queries, features)"}, "k = 5", "Euclidean"),
        "farthest": ({"topk(k, dim=1)": "topk(k, dim=1, largest=False)"}, "k = 5", "least similar"),
        "ignores k": ({"topk(k, ": "topk(1, "}, "k = 5", "only the nearest"),
        "ties go up": ({VOTE: "return 2 - votes.flip(1).argmax(1)"}, "k = 5", "a tie"),
        "normalises columns": ({"features, dim=1": "features, dim=0"}, "k = 5", None),
        "the median label": ({VOTE: "return labels[nearest].median(1).values"}, "k = 5", None),
        "an index for a label": ({VOTE: "return nearest[:, 0]"}, "k = 5", None),
    },
    "caffe2_step": {
        "PyTorch's": (
            {
                "change = lr * gradient": "change = gradient",
                "weight - (change": "weight - lr * (change",
            },
            "not Caffe2's",
            "until the learning rate falls",
        ),
        "two rates": ({"weight - (change": "weight - lr * (change"}, "not Caffe2's", "twice"),
        "no Nesterov": (
            {UPDATE: "return weight - velocity, velocity"},
            "not Caffe2's",
            "plain momentum",
        ),
        "keeps the whole update": (
            {"velocity), velocity": "velocity), change + momentum * velocity"},
            "not Caffe2's",
            None,
        ),
        "uphill": ({"weight - (": "weight + ("}, "not Caffe2's", None),
    },
}
# Answers that differ from the solution, and are right too.
RIGHT = [
    (
        "average_over_ranks",
        {WEIGHED: "gradient.mul_(shard_size)", TOTAL: "    return total / batch_size\n"},
    ),
    (
        "shard_for_step",
        {
            ORDER: "__import__('numpy').random.default_rng(epoch).permutation(count)",
            SHARD: "torch.tensor(batch).tensor_split(ranks)[rank]",
        },
    ),
    ("nearest_neighbours", {"F.normalize(queries, dim=1)": "queries"}),
    ("nearest_neighbours", {VOTE: "return labels[nearest].mode(1).values"}),
    (
        "caffe2_step",
        {
            "momentum * velocity + change": "momentum * velocity - change",
            UPDATE: "return weight - change + momentum * velocity, velocity",
        },
    ),
]


def answer(replacements):
    """A student's file, which a grader can also run in another process."""
    source = inspect.getsource(solutions)
    for old, new in replacements.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path("answer.py").write_text(source)
    return SimpleNamespace(**runpy.run_path("answer.py"))


@pytest.mark.parametrize("name", GRADERS)
def test_a_grader_fails_on_the_gap_and_passes_on_the_solution(name):
    with pytest.raises(NotImplementedError):
        GRADERS[name](exercises)
    GRADERS[name](solutions)


@pytest.mark.parametrize(("name", "replacements"), RIGHT)
def test_a_grader_passes_another_right_answer(name, replacements):
    work = answer(replacements)
    assert GRADERS[name](work) is None  # it would raise


@pytest.mark.parametrize(("name", "mistake"), [(name, m) for name in WRONG for m in WRONG[name]])
def test_a_grader_fails_a_wrong_answer_with_its_own_hint_or_none(name, mistake):
    replacements, problem, hint = WRONG[name][mistake]
    with pytest.raises(pytest.fail.Exception) as failure:
        GRADERS[name](answer(replacements))
    said, _, hinted = str(failure.value).partition("\nHint: ")
    assert problem in said
    assert hint in hinted if hint else not hinted


def test_every_exercise_has_a_solution_a_grader_and_wrong_answers():
    gaps = {
        name: gap
        for name, gap in vars(exercises).items()
        if getattr(gap, "__module__", None) == exercises.__name__
    }
    assert {name.lower() for name in gaps} == set(GRADERS) == set(WRONG)
    for name, gap in gaps.items():
        assert inspect.signature(gap) == inspect.signature(getattr(solutions, name))

import re
import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from support import ROOT, assert_identical, load_script, refusal, run_python, words

minimal = load_script("cifar_resnet/minimal.py")
parallel = load_script("cifar_resnet/minimal_parallel.py")


def test_minimal_py_learns(cifar, capsys):
    top1 = minimal.main(words("--epochs 8 --batch-size 12 --data-dir", cifar))["top1"]
    assert capsys.readouterr().out.endswith(f"top-1 {top1:.2f}%\n") and top1 > 60


@pytest.mark.parametrize("lesson", [minimal, parallel])
def test_a_record_is_a_label_and_three_planes(lesson, cifar):
    layout = np.dtype([("label", np.uint8), ("image", np.uint8, (3, 32, 32))])
    for train, pattern in [(True, "data_batch_*"), (False, "test_batch*")]:
        stored = b"".join(path.read_bytes() for path in sorted(cifar.rglob(pattern)))
        records = np.frombuffer(stored, layout)
        expected = torch.tensor(records["image"].copy()), torch.tensor(records["label"].tolist())
        assert_identical(lesson.load_cifar10(cifar, train), expected)


@pytest.mark.parametrize("lesson", [minimal, parallel])
@pytest.mark.parametrize("name", ["data_batch_3.bin", "test_batch.bin"])
def test_a_missing_file_is_named(lesson, name, cifar, capsys):
    shutil.copytree(cifar, "data")
    Path("data/cifar-10-batches-bin", name).unlink()
    assert name in refusal(capsys, lesson.main, words("--data-dir data --batch-size 12"))


def test_orthogonalise_keeps_the_directions_and_evens_out_their_lengths():
    noise = torch.randn(8, 27, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    gradient = left @ torch.linspace(1, 0.05, 8).diag() @ right
    lengths = left.T @ minimal.orthogonalise(gradient.view(8, 3, 3, 3)).flatten(1) @ right.T
    torch.testing.assert_close(lengths, lengths.diag().diag(), rtol=0, atol=1e-4)
    assert lengths.diag().min() > 0.6 and lengths.diag().max() < 1.3


def test_one_rank_takes_the_steps_of_a_textbook_loop(cifar):
    images, labels = parallel.load_cifar10(cifar, train=True)
    model = parallel.create_model()
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=3)
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(model(images / 127.5 - 1), labels).backward()
        optimizer.step()
        schedule.step()
    args = Namespace(epochs=3, batch_size=len(labels), lr=0.02)
    torch.testing.assert_close(parallel.train(images, labels, args, 0, 1), model.state_dict())


@pytest.mark.slow
def test_three_ranks_with_uneven_shards_equal_one_process(cifar):
    shutil.copy(ROOT / "cifar_resnet/minimal_parallel.py", "alone.py")
    done = run_python("alone.py --processes 3 --batch-size 10 --epochs 4 --data-dir", cifar)
    difference, top1 = re.search(r"weights: (\S+)\ntop-1 (\S+)%\n\Z", done.stdout).groups()
    assert 0 < float(difference) < 1e-5  # 0 would mean that the sums were never split
    assert float(top1) > 60

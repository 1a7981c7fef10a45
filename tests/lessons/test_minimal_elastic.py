import random
import shutil
import signal
from pathlib import Path

import pytest
import torch

from support import (
    ROOT,
    assert_identical,
    assert_same_update,
    load_script,
    refusal,
    run_python,
    torchrun,
    words,
)

SCRIPT = "imagenet_elastic/minimal.py"
lesson = load_script(SCRIPT)
JOB = "--image-size 32 --epochs 3 --batch-size 10 --lr 0.01"  # 6 steps on the 24 images


@pytest.fixture(autouse=True)
def sigterm_as_it_was():
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


def learnt(path):
    saved = torch.load(path)
    return saved["step"], saved["model"], saved["optimizer"]["state"]


@pytest.mark.parametrize(
    ("number", "ending", "saved_step"),
    [(signal.SIGTERM, SystemExit, 5), (signal.SIGINT, KeyboardInterrupt, 3)],
)
def test_a_resumed_run_equals_an_uninterrupted_one(number, ending, saved_step, folder, monkeypatch):
    argv = words(folder, JOB, "--checkpoint-steps 3")
    expected = lesson.main([*argv, "--checkpoint", "runs/whole.pt"])
    load_shard, steps = lesson.load_shard, []

    def load_and_interrupt_once(data, step, batch_size):
        steps.append(step)
        if len(steps) == 5:
            signal.raise_signal(number)
        return load_shard(data, step, batch_size)

    monkeypatch.setattr(lesson, "load_shard", load_and_interrupt_once)
    with pytest.raises(ending):
        lesson.main(argv)
    assert lesson.main(argv) == expected
    assert steps[5:] == list(range(saved_step, 6))
    assert_identical(learnt("minimal.pt"), learnt("runs/whole.pt"))


def test_a_failed_save_leaves_the_last_checkpoint(folder, monkeypatch, capsys):
    save = torch.save

    def fill_the_disk(state, path):
        if state["step"] > 3:
            Path(path).write_bytes(b"half")
            raise OSError("No space left on device")
        save(state, path)

    monkeypatch.setattr(torch, "save", fill_the_disk)
    assert "No space" in refusal(capsys, lesson.main, words(folder, JOB, "--checkpoint-steps 3"))
    assert learnt("minimal.pt")[0] == 3


def test_a_checkpoint_follows_its_data_but_refuses_another_job(folder, capsys):
    first = lesson.main(words(folder, JOB))
    before = Path("minimal.pt").read_bytes()
    shutil.copytree(folder, "moved")
    assert lesson.main(words("moved", JOB)) == first

    for flag, value in [("epochs", 4), ("lr", 0.1), ("batch-size", 8), ("image-size", 40)]:
        message = refusal(capsys, lesson.main, words(folder, JOB, f"--{flag}", value))
        assert flag.replace("-", "_") in message and "--checkpoint" in message
    image = min(Path("moved/train/ant").iterdir())
    image.write_bytes(image.read_bytes() + b"edited")
    assert "different data" in refusal(capsys, lesson.main, words("moved", JOB))
    assert Path("minimal.pt").read_bytes() == before


class Draws:
    """A data set whose image is its augmentation's random draw, and whose label is its index."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return torch.rand(()), index


@pytest.mark.parametrize("seed", range(8))
def test_any_number_of_ranks_sees_the_same_batches_and_crops(seed, monkeypatch):
    choose = random.Random(seed).randint
    data, batch_size, ranks = Draws(choose(20, 50)), choose(5, 10), choose(2, 5)

    def batch(step, ranks):
        monkeypatch.setattr(lesson.dist, "get_world_size", lambda: ranks)
        pairs = []
        for rank in range(ranks):
            monkeypatch.setattr(lesson.dist, "get_rank", lambda rank=rank: rank)
            draws, indices = lesson.load_shard(data, step, batch_size)
            pairs += zip(indices.tolist(), draws.tolist())
        return sorted(pairs)

    steps = len(data) // batch_size
    batches = [batch(step, 1) for step in range(2 * steps)]
    assert [batch(step, ranks) for step in range(2 * steps)] == batches
    for epoch in (batches[:steps], batches[steps:]):
        assert len({index for each in epoch for index, _ in each}) == steps * batch_size
    assert len({draw for each in batches for _, draw in each}) == 2 * steps * batch_size


@pytest.mark.slow
def test_three_ranks_resume_exactly_and_two_can_take_over(folder):
    done = run_python(Path(__file__).with_name("minimal_ranks.py"), ROOT / SCRIPT, folder, JOB)
    assert done.stdout.count("at step 4\n") == 2
    assert_identical(learnt("resumed.pt"), learnt("uninterrupted.pt"))
    torch.manual_seed(0)
    start = lesson.create_model(6).state_dict()
    assert_same_update(learnt("resized.pt")[1], learnt("alone.pt")[1], start)


@pytest.mark.slow
def test_a_copy_under_torchrun_scores_each_image_once(folder):
    shutil.copy(ROOT / SCRIPT, "alone.py")
    done = torchrun(2, "alone.py", folder, JOB)
    model = lesson.create_model(6).eval()
    model.load_state_dict(learnt("minimal.pt")[1])
    _, val_set = lesson.load_folders(folder, 32)
    hits = sum(model(image[None]).argmax().item() == label for image, label in val_set)
    assert done.stdout.endswith(f"top-1 {100 * hits / 13:.2f}%\n")
    assert done.stdout.count("top-1") == 1

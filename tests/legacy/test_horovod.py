from pathlib import Path

import pytest

from support import (
    ROOT,
    assert_identical,
    assert_same_update,
    load_script,
    result,
    untimed_metrics,
    weights,
    words,
)
from support.cifar import write_cifar

pytestmark = pytest.mark.legacy
SCRIPT = ROOT / "cifar_resnet" / "train_horovod.py"
FIRST = "checkpoint-instance-0.pt"


def test_two_ranks_learn_agree_resume_and_score_as_train_py_does(horovodrun):
    data = write_cifar(Path("data"), test=157)
    flags = [
        SCRIPT,
        "--recipe quick --epochs 4 --batch-size 6 --device cpu --precision fp32 --data-dir",
        data,
    ]
    printed = horovodrun(*flags, each=["--output whole", "--max-steps 7", "--resume"]).stdout
    assert printed.count("global batch 12") == 3  # once a run
    resumed, final = Path("runs/cifar_resnet/1"), result(Path("whole"))
    for index in range(2):
        assert_identical(
            weights(resumed / f"checkpoint-instance-{index}.pt"), weights(f"whole/{FIRST}")
        )
    assert untimed_metrics(resumed) == untimed_metrics(Path("whole"))

    scoring = f"--device cpu --precision fp32 --output again --evaluate whole/{FIRST} --data-dir"
    load_script("cifar_resnet/train.py").main(words(scoring, data))
    assert (final["val_count"], final["top1"]) == (157, result(Path("again"))["top1"])
    assert final["top1"] > 50


def test_two_ranks_update_is_that_of_one_process_on_the_joined_batch(
    horovodrun, without_batch_norm, cifar
):
    """With clipping, which must wait for the averages."""
    flags = ["--recipe quick --max-steps 1 --device cpu --precision fp32 --data-dir", cifar]
    flags.append("--optimizer sgd --clip-grad 0.1")
    horovodrun("wrapper.py", SCRIPT, *flags, "--batch-size 6 --output two")
    for rest in ("--output one", "--output start --lr 0"):
        without_batch_norm(SCRIPT.with_name("train.py"), *flags, "--batch-size 12", rest)
    assert_same_update(*(weights(f"{name}/{FIRST}") for name in ("two", "one", "start")))

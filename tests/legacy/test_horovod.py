from pathlib import Path

import pytest

from support import (
    ROOT,
    assert_identical,
    assert_same_update,
    load_script,
    result,
    run_python,
    untimed_metrics,
    weights,
    words,
)
from support.cifar import WITHOUT_BATCH_NORM, write_cifar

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
    assert horovodrun(*flags, "--output unbroken").stdout.count("global batch 12") == 1
    horovodrun(*flags, "--max-steps 7")
    horovodrun(*flags, "--resume")
    resumed, final = Path("runs/cifar_resnet/1"), result(Path("unbroken"))
    for index in range(2):
        assert_identical(
            weights(resumed / f"checkpoint-instance-{index}.pt"), weights(f"unbroken/{FIRST}")
        )
    assert untimed_metrics(resumed) == untimed_metrics(Path("unbroken"))

    scoring = f"--device cpu --precision fp32 --output again --evaluate unbroken/{FIRST} --data-dir"
    load_script("cifar_resnet/train.py").main(words(scoring, data))
    assert (final["val_count"], final["top1"]) == (157, result(Path("again"))["top1"])
    assert final["top1"] > 50


def test_two_ranks_update_is_that_of_one_process_on_the_joined_batch(horovodrun, cifar):
    Path("wrapper.py").write_text(WITHOUT_BATCH_NORM)
    flags = ["--recipe quick --max-steps 1 --device cpu --precision fp32 --data-dir", cifar]
    horovodrun("wrapper.py", SCRIPT, *flags, "--batch-size 6 --output two")
    for rest in ("--output one", "--output start --lr 0"):
        run_python("wrapper.py", SCRIPT.with_name("train.py"), *flags, "--batch-size 12", rest)
    assert_same_update(*(weights(f"{name}/{FIRST}") for name in ("two", "one", "start")))

import json
import shutil
from pathlib import Path

import pytest

from vision_recipes.cli import main
from vision_recipes.examples import EXAMPLES
from vision_recipes.judge.run_files import unfinished_note

from support import STORED, refusal, result


def write_run(steps, flags=None, **more):
    """`steps` are those of its rows. With no flags it has no result."""
    Path("run").mkdir()
    rows = [{"epoch": epoch, "step": step, "top1": 50} for epoch, step in enumerate(steps, 1)]
    Path("run/metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    if flags:
        Path("run/result.json").write_text(json.dumps({"top1": 50, "flags": flags, **more}))
    return Path("run")


@pytest.mark.parametrize("version", ["v1", "v2", "v3", "v4"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_every_stored_run_stopped_after_the_first_of_two_epochs(version, example):
    stored = STORED / version / example
    record = result(stored)
    step = record["flags"]["max_steps"]
    assert f"unfinished: --max-steps stopped it at step {step}" in unfinished_note(stored)

    # The same run, taken on to its end by a --max-steps that is just enough.
    row = json.loads((stored / "metrics.jsonl").read_text())
    rows = [row, row | {"epoch": 2, "step": 2 * step}]
    record["flags"]["max_steps"] = 2 * step
    if "step" in record:
        record["step"] = 2 * step
    Path("metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    Path("result.json").write_text(json.dumps(record))
    assert unfinished_note(Path()) is None


@pytest.mark.parametrize(
    "steps, flags, more, expected",
    [
        ([5, 10, 14], {"epochs": 3, "max_steps": 14}, {}, "at step 14 of 15"),
        ([5, 10], {"epoch": 3, "max_steps": 10}, {}, "at step 10 of 15"),
        ([5, 10], {"epochs": 3, "max_steps": 7}, {}, "at step 10 of 15"),  # resumed with too few
        ([5, 10, 15], {"epochs": 3, "max_steps": 15}, {}, None),
        ([5], {"epochs": 1, "max_steps": 99}, {}, None),
        ([5, 10], {"epochs": 2, "max_steps": None}, {}, None),
        ([], {"epochs": 3, "max_steps": 4, "evaluate": "a.pt"}, {"step": 4}, None),
        ([4], {"epochs": 1, "max_steps": 4}, {"total_steps": 5}, "at step 4 of 5"),
        ([5], {"epochs": 1, "max_steps": 5}, {"total_steps": 5}, None),
        ([4], {"epochs": 1, "max_steps": 4}, {}, "unless that step was its last"),
        ([4], {"num_epochs": 1, "max_steps": 4, "epoch_size": 25, "batch_size": 6}, {}, None),
        ([5, 10], None, {}, "killed or is still going, after epoch 2"),
        ([], None, {}, "no epoch has ended"),
    ],
)
def test_how_far_a_run_came(steps, flags, more, expected):
    note = unfinished_note(write_run(steps, flags, **more))
    assert note.endswith(expected) if expected else note is None


def test_a_checkpoint_that_is_kept_apart_from_its_run_gets_no_note():
    shutil.copy(STORED / "v4" / "imagenet_elastic" / "checkpoint.pth.tar", ".")
    Path(".job").touch()  # --checkpoint-file locks its folder too
    assert unfinished_note(Path()) is None and unfinished_note(Path("absent")) is None


@pytest.mark.parametrize(
    "record",
    [
        "{",
        "[" * 100_000,
        '{"flags": {"max_steps": "4", "epochs": []}}',
        '{"step": 1e308, "flags": {"max_steps": 1, "epochs": 1e308}}',
    ],
    ids=range(4),
)
def test_the_note_neither_raises_nor_prints(record, capsys):
    run = write_run([5, 10])
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"epoch": 3, "st')
    assert unfinished_note(run).endswith("after epoch 2")
    (run / "result.json").write_text(record)
    assert unfinished_note(run) is None
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("command", ["report", "compare"])
def test_a_run_in_its_first_epoch_is_called_unfinished(command, capsys):
    write_run([])
    assert "run is unfinished, and has no score yet" in refusal(capsys, main, [command, "run"])

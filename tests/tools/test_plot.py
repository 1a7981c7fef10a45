from pathlib import Path

from PIL import Image

from tools.cli import main
from tools.plot import draw

from support import refusal


def write_run(name, text):
    Path(name).mkdir()
    Path(name, "metrics.jsonl").write_text(text)
    return Path(name)


def test_each_run_is_drawn_with_what_it_has_so_far():
    done = write_run("done", '{"epoch": 1, "top1": 50}\n{"epoch": 2, "top1": 75}\n')
    going = write_run("going", '{"epoch": 1, "train_top1": 40, "top1": null}\n{"epoch": 2, "to')
    lines = draw([done, going]).axes[1].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[1, 50], [2, 75]], [[1, 40]]]
    main(["plot", "done"])
    assert Image.open("done/curves.png").size == (1100, 770)


def test_a_folder_that_is_no_run_is_named(capsys):
    write_run("other", "[1, 2]\n")
    assert "absent/metrics.jsonl" in refusal(capsys, main, ["plot", "absent"])
    assert "line 1" in refusal(capsys, main, ["plot", "other"])

import os
from pathlib import Path
from xml.etree import ElementTree

from PIL import Image

from vision_recipes.cli import main
from vision_recipes.judge.plot import draw
from vision_recipes.output import check_replaceable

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
    assert Image.open("done/curves.png").convert("L").size == (1100, 770)  # it decodes whole


def test_a_folder_that_is_no_run_is_named(capsys):
    write_run("other", "[1, 2]\n")
    assert "absent/metrics.jsonl" in refusal(capsys, main, ["plot", "absent"])
    assert "line 1" in refusal(capsys, main, ["plot", "other"])


def test_damaged_rows_are_dropped_with_a_note(capsys):
    run = write_run("run", "")
    lines = [b'{"epoch": 1, "top1": 50}', b"\xff\0\0", b'{"epoch": 3, "top1": "?", "lr": NaN}']
    lines += [b'{"epoch": 4, "top1": 80}', b'{"epoch": 5, "top1": 9']
    (run / "metrics.jsonl").write_bytes(b"\n".join(lines))
    assert draw([run]).axes[1].lines[0].get_xydata().tolist() == [[1, 50], [4, 80]]
    assert "run/metrics.jsonl: left out the damaged line 2 and 1 more" in capsys.readouterr().err


def test_a_runs_name_is_only_text(capsys):
    names = ["lr$1_$2", "_first", os.fsdecode(b"caf\xe9")]
    runs = [write_run(name, '{"epoch": 1, "top1": 50}\n') for name in names]
    texts = draw(runs).legends[0].get_texts()
    assert [text.get_text() for text in texts] == ["lr$1_$2", "_first", r"caf\udce9"]
    output = Path(names[2], "new", "fig.svg")
    main(["plot", *names, "--output", str(output)])
    assert capsys.readouterr().out == "drew caf\\udce9/new/fig.svg\n"
    assert ElementTree.parse(output).getroot().tag.endswith("svg")
    check_replaceable(output, "vision-recipes plot")


def test_a_photograph_is_not_replaced_and_other_formats_are_refused(capsys):
    write_run("run", '{"epoch": 1, "top1": 50}\n')
    Image.new("RGB", (8, 8)).save("photo.png")
    for output, cause in [("photo", "photo.png exists"), ("new.svgz", "must end in")]:
        assert cause in refusal(capsys, main, ["plot", "run", "--output", output])
    assert Image.open("photo.png").size == (8, 8) and not Path("new.svgz").exists()


def test_a_probes_speed_is_not_drawn_beside_a_fine_tunes():
    probe = write_run("probe", '{"epoch": 1, "images_per_second": 21072}')
    (probe / "result.json").write_text('{"example": "dino_linear", "flags": {}}')
    tuned = write_run("tuned", '{"epoch": 1, "images_per_second": 15}')
    assert [line.get_ydata()[0] for line in draw([probe, tuned]).axes[3].lines] == [15]

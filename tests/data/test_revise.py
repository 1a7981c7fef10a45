"""`vision-recipes revise`, against what training reads and what `prepare` writes."""

import csv
import io
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vision_recipes.cli import main
from vision_recipes.text import spreadsheet_text

from support import STORED, load_script, words
from support.sources import as_the_examples_see, files, listing, manifest, places, prepare, write
from support.sources import image as plain_image


def photo(number, turn=None, size=(64, 48), kind="PNG"):
    """Smooth patches of colour, which are unlike those of any other number."""
    patches = np.random.RandomState(number).randint(0, 256, (6, 8, 3), np.uint8)
    image = Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)
    file = io.BytesIO()
    (image if turn is None else image.transpose(turn)).save(file, kind)
    return file.getvalue()


def photos(folder, numbers):
    return {f"{folder}/{number}.png": photo(number) for number in numbers}


def table(*rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


def revise(*flags, source="src", destination="out"):
    main(words("revise", source, destination, *flags))


def decide(*rows, **folders):
    write(".", {"decisions.csv": table(("path", "label"), *rows)})
    revise("--decisions decisions.csv", **folders)


def add_answers(*rows, flags="", **folders):
    write(".", {"answers.csv": table(("path", "prediction", "confidence"), *rows)})
    revise("--add answers.csv", flags, **folders)


def refusal(capsys, call, *arguments):
    with pytest.raises(SystemExit, match="2"):
        call(*arguments)
    assert not {"out", ".out.partial"} & {*listing()}
    return capsys.readouterr().err


def notes(root="out"):
    rows = manifest(root).items()
    return {Path(name).name: row["note"].partition(":")[0] for name, row in rows if row["note"]}


SPLIT = photos("train/cat", range(3)) | photos("train/dog", range(3, 6))
SPLIT |= photos("val/cat", [6]) | photos("val/dog", [7]) | photos("test/dog", [8])
UNSPLIT = photos("cat", range(10)) | photos("dog", range(10, 20))


@pytest.fixture
def source():
    return write("src", SPLIT)


# What SRC has


@pytest.mark.parametrize("seed", range(6))
def test_any_decisions_leave_each_image_in_the_split_where_training_saw_it(seed):
    draw = random.Random(seed)
    fraction, prefix = draw.choice([0.2, 0.35]), draw.choice(["", "Training/"])
    content = {prefix + name: image for name, image in UNSPLIT.items()}
    write("src", content)
    _, val = load_script("imagenet_elastic/images.py").list_for_training(Path("src"), fraction, str)
    held = {path.read_bytes() for path in val.paths()}
    decided = {name: draw.choice(["cat", "dog", ""]) for name in draw.sample(sorted(content), 6)}
    write(".", {"d.csv": table(("path", "label"), *decided.items())})
    revise(f"--decisions d.csv --val-fraction {fraction}")

    labels = {image: decided.get(name, Path(name).parent.name) for name, image in content.items()}
    expected = {x: ("val" if x in held else "train", label) for x, label in labels.items() if label}
    assert as_the_examples_see("out") == expected
    assert files("src") == content and manifest().keys() == content.keys()


def test_nothing_of_the_source_is_lost_in_silence(capsys):
    odd = {
        "train/cat/12:30  a.png": photo(20),
        "train/cat/A.png": photo(21),
        "train/cat/a.png": photo(22),
        "train/why?/deep/caf\udce9": photo(23),
        "train/loose.png": photo(24),
        "test/1.png": photo(25),
        "unsorted/day/1.png": photo(26),
    }
    good = {name: image for name, image in SPLIT.items() if "test" not in name} | odd
    write("src", good | {"val/dog/cut.png": photo(27)[:60], "notes.txt": "x"})
    revise()
    assert files("out") == good
    assert notes() == {"cut.png": "unreadable"} and len(manifest()) == len(good) + 1
    printed = capsys.readouterr().out
    assert "val/dog/cut.png" in printed and "1 .txt" in printed
    assert "without a label, kept as they were: 3" in printed


def test_other_names_of_splits_and_classes_are_read_as_training_reads_them():
    write("src", {name.replace("val/dog", "val/Dog"): image for name, image in SPLIT.items()})
    Path("src/val").rename("src/valid")
    revise()
    assert files("out") == SPLIT


def test_tiny_imagenet_s_validation_images_get_their_labels():
    train = {name: image for name, image in SPLIT.items() if "train" in name}
    labels = {"val/val_annotations.txt": "6.png\tcat\t0\n7.png\tdog\t0\n"}
    revise(source=write("src", train | photos("val/images", [6, 7]) | labels))
    assert as_the_examples_see("out") == as_the_examples_see("src")


def test_the_destination_must_be_new_and_outside(source, capsys):
    assert "inside" in refusal(capsys, lambda: revise(destination="src/next"))
    assert "not empty" in refusal(capsys, lambda: revise(destination=write("used", {"a": "b"})))
    assert files("src") == SPLIT


# Decisions


def test_decisions_keep_relabel_remove_and_make_classes(source, capsys):
    write("src", {"train/dog/0.png": photo(9)})
    decide(
        ("train/cat/0.png", "DOG "),
        ("train/cat/1.png", "cat"),
        ("train/dog/3.png", ""),
        ("train/dog/4.png", "../red fox"),
        ("val/dog/7.png", "../Red_Fox"),
        ("test/dog/8.png", "cat"),
        ("test/dog/8.png", "Cat"),
    )
    assert files("out") == {
        **photos("train/cat", [1, 2]),
        **photos("train/dog", [5]),
        "train/dog/0.png": photo(9),
        "train/dog/0 (2).png": photo(0),
        **photos("train/_.._red fox", [4]),
        **photos("val/_.._red fox", [7]),
        **photos("val/cat", [6]),
        **photos("test/cat", [8]),
    }
    printed = capsys.readouterr().out
    assert "labels changed: 2 train, 1 val, 1 test\nimages removed: 1 train, 0 val" in printed
    assert "another spelling: DOG as dog" in printed
    assert manifest()["val/dog/7.png"]["previous_label"] == "dog"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_decisions_survive_a_spreadsheet(source, encoding, delimiter):
    write("src", {"train/007/a,  b.png": photo(9), "train/-ve/é.png": photo(10)})
    Path("alias").symlink_to("src")
    rows = [
        ("Score", "PATH", "Label "),
        ("0,5", Path("alias/train/cat/0.png").absolute(), "7"),
        ("", "", ""),
        ("0,4", "train/007/a,  b.png", spreadsheet_text("-ve")),
        ("0,3", "train\\-ve\\é.png", "crème brûlée"),
        ("0,2", "src/train/dog/3.png"),
    ]
    write(".", {"d.csv": table(*rows, delimiter=delimiter).encode(encoding)})
    revise("--decisions d.csv")
    labels = [places().get(photo(number), "  ")[1] for number in (0, 9, 10, 3)]
    assert labels == ["007", "-ve", "crème brûlée", " "]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,label\ntrain/cat/9.png,dog", "line 2 of d.csv names 'train/cat/9.png'"),
        ("path,label\n/elsewhere/train/cat/0.png,dog", "not an image of src"),
        ("path,label\ntrain/cat/0.png,dog\n./train/cat/0.png,", "line 3 of d.csv removes it"),
        ("path,label\ntrain/cat/0.png,dog,big", "more cells than the header"),
        ("path,label\ntrain/cat/0.png,#N/A", "no label"),
        ("path,label\ntrain/cat/0.png,<5\ntrain/cat/1.png,>5", "share the folder"),
        ("path,label\nval/cat/6.png,fox", "fox would have no training image"),
        ("path,label\nval/cat/6.png,\nval/dog/7.png,\ntest/dog/8.png,", "to validate on"),
        ("path,label,Label\ntrain/cat/0.png,cat,dog", "two columns"),
        ("path,prediction\ntrain/cat/0.png,dog", "columns path, label"),
        ("", "columns path, label"),
    ],
)
def test_bad_decisions_are_named_and_nothing_is_written(source, content, message, capsys):
    write(".", {"d.csv": content})
    assert message in refusal(capsys, revise, "--decisions d.csv")


# Class folders


def test_class_folders_are_split_as_prepare_splits_them(source):
    write("more", photos("Cat", range(20, 30)) | photos("fox", range(30, 35)))
    write("more", {"fox/cut.png": "no image", "loose.png": photo(40)})
    prepare(source="more", destination="prepared")
    revise("--add more")
    assert files("out") == SPLIT | {name.lower(): x for name, x in files("prepared").items()}
    assert notes() == {"cut.png": "unreadable", "loose.png": "no label"}


def test_added_splits_are_kept(source):
    more = photos("train/fox", [20]) | photos("val/fox", [21, 22]) | photos("test/cat", [23])
    revise("--add", write("more", more | photos("val/eel", [24])))
    assert files("out") == SPLIT | more and notes() == {"24.png": "of a class that training lacks"}


def test_where_training_validates_on_test_no_val_takes_its_place():
    write("src", {name.replace("val/", "test/"): image for name, image in SPLIT.items()})
    revise("--add", write("more", photos("fox", range(20, 25))))
    seen = as_the_examples_see("out")
    assert seen.items() > as_the_examples_see("src").items() and ("val", "fox") in seen.values()


@pytest.mark.parametrize("name", ["0.png", "images/0.png", "june/cat/0.png"])
def test_a_folder_that_is_not_of_classes_is_refused(source, name, capsys):
    write("more", {name: photo(20)})
    assert "a folder for each class" in refusal(capsys, revise, "--add more")


@pytest.mark.parametrize("as_answers", [False, True])
def test_no_copy_of_an_image_of_the_source_is_added(source, as_answers):
    write("src", {"test/hidden.png": photo(9)})
    copies = {"same.png": photo(6), "trained.png": photo(0), "hidden.png": photo(9)}
    copies["small.jpg"] = photo(7, size=(48, 36), kind="JPEG")
    copies["large.jpg"] = photo(1, size=(200, 150), kind="JPEG")
    for turn in Image.Transpose:
        copies[f"{turn.name}.jpg"] = photo(6 + turn % 3, turn, (96, 72), "JPEG")
    write("more/cat", copies | photos(".", [20, 21]))
    if as_answers:
        add_answers(*((path, "cat", 1) for path in Path("more/cat").iterdir()))
    else:
        revise("--add more")
    assert {*files("out").values()} == {*files("src").values(), photo(20), photo(21)}
    assert notes() == dict.fromkeys(copies, "already in SRC")


def test_added_copies_of_each_other_stay_in_one_split(source):
    mirrored = {f"fox/m{n}.png": photo(n, Image.Transpose.FLIP_LEFT_RIGHT) for n in range(20, 30)}
    twice = {"fox/again.png": photo(20), "fox/x.png": photo(40), "cat/y.png": photo(40)}
    revise("--add", write("more", photos("fox", range(20, 30)) | mirrored | twice))
    sides = [places()[photo(number)] for number in range(20, 30)]
    assert sides == [places()[image] for image in mirrored.values()] and len(set(sides)) == 2
    assert notes() == {"again.png": "added twice"} | dict.fromkeys(
        ["x.png", "y.png"], "given two labels"
    )


def test_plain_colours_that_are_close_are_no_copies(source):
    swatches = {f"blue/{number}.png": plain_image(number) for number in range(5)}
    revise("--add", write("more", swatches))
    assert places().keys() == {*SPLIT.values(), *swatches.values()}


def test_a_patient_s_new_images_join_the_old_ones(capsys):
    def visits(start):
        names = (f"{('cat', 'dog')[n % 2]}/patient{n // 2}/{start + n}.png" for n in range(12))
        return {name: photo(start + n) for n, name in enumerate(names)}

    pattern = ["--group-pattern", r"patient(\d+)"]
    main(["prepare", str(write("raw", visits(0))), "src", *pattern])
    write("more/train", visits(20))
    assert pattern[1] in refusal(capsys, revise, "--add more")
    main(["revise", "src", "out", "--add", "more", *pattern])
    rows = manifest().values()
    assert len({(row["group"], row["split"]) for row in rows}) == 6 and len(files("out")) == 24

    write("pile", visits(40))
    lines = ((f"pile/{name}", "cat", 1) for name in visits(40))
    write(".", {"a.csv": table(("path", "prediction", "confidence"), *lines)})
    main(["revise", "out", "third", "--add", "a.csv", *pattern])
    trained = {row["group"] for row in rows if row["split"] == "train"}
    answers = [row for row in manifest("third").values() if row["labelled_by"] == "model"]
    assert {row["group"] for row in answers if row["destination"]} == trained
    assert len(answers) == 12 and len(trained) < 6


# Predictions


@pytest.mark.parametrize(("flags", "count"), [("", 2), ("--min-confidence 0.5", 3)])
def test_confident_answers_go_to_training(source, flags, count):
    write(
        "pile", {"a  b.png": photo(20), "b.png": photo(21), "c.png": photo(22), "d.png": photo(23)}
    )
    rows = ("pile/a  b.png", "cat", 0.8), ("pile/b.png", "dog", 1), ("pile/c.png", "dog", 0.799999)
    add_answers(*rows, ("pile/d.png", "tabby", 0.9), flags=flags)
    added = {
        f"train/{label}/{path[5:]}": Path(path).read_bytes() for path, label, _ in rows[:count]
    }
    assert files("out") == SPLIT | added
    marked = {row["destination"] for row in manifest().values() if row["labelled_by"] == "model"}
    assert marked - {""} == added.keys()


def test_answers_from_a_spreadsheet_and_an_indexed_run(source, capsys):
    lines = ["PATH;PREDICTION;CONFIDENCE;FAMILIAR", "pile/20.png;cat;0,95;TRUE"]
    lines += ["pile/21.png;cat;0,99;FALSE", "pile/22.png;dog;85 %;true", "pile/23.png;dog;9%;true"]
    write("there", photos("pile", range(20, 24)) | {"answers.csv": "\r\n".join(lines)})
    revise("--add there/answers.csv")
    assert files("out") == SPLIT | photos("train/cat", [20]) | photos("train/dog", [22])
    assert "unfamiliar: 1\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,prediction,confidence\n1.png,cat,950000", "not a number from 0 to 1"),
        ("path,prediction,confidence\n1.png,cat,", "not a number from 0 to 1"),
        ("path,prediction,confidence\n1.png,cat,0,95", "more cells"),
        ("path,prediction,confidence,familiar\n1.png,cat,1,maybe", "not true or false"),
        ("path,prediction,confidence\n2.png,cat,1", "where `predict` ran"),
        ("path,prediction,confidence\ntrain/cat/0.png,cat,1", "could be in"),
        ('{"path": "1.png", "classes": ["cat"]}', "--format csv"),
    ],
)
def test_bad_answers_are_named(source, content, message, capsys):
    write(".", {"a.csv": content, "1.png": photo(20), "train/cat/0.png": photo(21)})
    assert message in refusal(capsys, revise, "--add a.csv")


def test_a_pile_within_the_source_can_be_added(source):
    write("src", photos("unlabelled", [20]))
    add_answers(("src/unlabelled/20.png", "cat", 1))
    assert files("out") == files("src") | photos("train/cat", [20])


def test_the_model_s_marks_last_until_a_label_is_changed(source):
    write(".", photos("pile", range(20, 24)))
    add_answers(*((f"pile/{number}.png", "cat", 1) for number in range(20, 24)))
    Path("out/train/cat/23.png").rename("out/val/cat/23.png")
    rows = ("train/cat/20.png", "dog"), ("train/cat/21.png", "cat")
    decide(*rows, source="out", destination="third")
    shutil.rmtree("third/val")
    shutil.rmtree("third/test")
    revise("--val-fraction 0.9", source="third", destination="fourth")
    for version in ("third", "fourth"):
        marked = {row["destination"] for row in manifest(version).values() if row["labelled_by"]}
        assert marked == photos("train/cat", [21, 22, 23]).keys()


# The manifest


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_manifest_is_our_own_record_to_both_commands(version):
    stored = manifest(STORED / version / "manifest")
    rows = {row["destination"]: row for row in stored.values() if row["destination"]}
    shutil.copytree(STORED / version / "manifest", "src")
    write("src", {name: photo(number) for number, name in enumerate(rows)})
    revise()
    for name, row in manifest().items():
        assert row["labelled_by"] == rows[name].get("labelled_by", "")
        assert row["group"] == rows[name]["group"]
    for folder in Path("out").glob("*/b"):  # the folders count, not the manifest's labels
        folder.rename(folder.with_name("c"))
    prepare(source="out", destination="again")
    assert files("again") == files("out")


def test_a_manifest_from_a_newer_release_is_refused(source, capsys):
    write("src", {"manifest.csv": "destination,group,manifest_version\nval/cat/6.png,,3\n"})
    assert "newer release" in refusal(capsys, revise)

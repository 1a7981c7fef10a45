"""`prepare` on images with a CSV of labels."""

import csv
import os
import random
import re
import subprocess
from contextlib import suppress
from itertools import product
from pathlib import Path

import pytest

from vision_recipes.data.prepare.dataset import Row
from vision_recipes.data.prepare.join import Index
from vision_recipes.data.prepare.messages import flag
from vision_recipes.data.prepare.tables import decode
from vision_recipes.text import printable, spreadsheet_text

from support import refusal
from support.sources import (
    as_the_examples_see,
    files,
    image,
    labels,
    listing,
    places,
    prepare,
    write,
)

LABELS = ["cat", "dog"] * 5
RIGHT = {image(n): label for n, label in enumerate(LABELS)}


def images_in(folder, start=0):
    return {f"{folder}/{n}.png": image(start + n) for n in range(10)}


def table(header, row, numbers=range(10)):
    rows = (row.format(n=n, label=LABELS[n], other=9 - n, odd=n % 2) for n in numbers)
    return "".join(f"{line}\n" for line in (header, *rows))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("id,breed", "{n},{label}"),
        ("breed,file", "{label},{n}.png"),
        ("width,CLASS,path,source", "{odd},{label},images/{n}.png,web"),
        ("rank,file,Category", "{other},{n}.png,{label}"),
        ("\ufeffid;label\r", "{n};{label}\r"),
        ("file\tkind", "{n}.PNG\t{label}"),
        ("id, label", '{n}, "{label}"'),
        (",id,breed", "{other},{n},{label}"),
        ("My pets,,\n\nid,breed,", "{n},{label},\n,,"),
        ("", "{n}.jpg,{label}"),
        ("path,label", "C:\\data\\images\\{n}.png,{label}"),
        ("path,label", "../input/images/{n}.png,{label}"),
        ("id,label,note", '{n},{label},"two\nlines"'),
        ("id,label", "{n},{label}\nid,label\n{n},{label}"),
        ("sep=;\nid;weight;label", "{n};1,5;{label}"),
    ],
)
def test_each_way_of_saving_gives_the_split_of_the_class_folders(header, row):
    write("src", {**images_in("images"), "labels.csv": table(header, row)})
    write("folders", {f"{label}/{n}.png": image(n) for n, label in enumerate(LABELS)})
    prepare()
    prepare(source="folders", destination="expected")
    assert labels() == RIGHT
    assert files("out") == files("expected")


@pytest.mark.parametrize("name", ["train.csv", "labels.csv", "trainLabels.csv"])
def test_kaggles_test_images_have_the_same_names_and_no_labels(name, capsys):
    tables = {
        name: table("id,width,label", "{n},640,{odd}"),
        "test.csv": table("id,width", "{n},640"),
        "sample_submission.csv": table("id,label", "{n},0"),
    }
    write("src", {**images_in("train"), **images_in("test", 100), **tables})
    prepare()
    assert labels() == {image(n): str(n % 2) for n in range(10)}
    assert len(files("out/val")) == 2
    assert "left out, no label: 10" in capsys.readouterr().out


def test_a_csv_for_each_split_and_no_image_from_the_wrong_one(capsys):
    tables = dict.fromkeys(["train.csv", "valid.csv"], table("id,label", "{n},{label}"))
    write("src", {**images_in("train_images"), **images_in("valid_images", 100), **tables})
    Path("src/valid_images/3.png").unlink()
    prepare()
    train = {image(n): ("train", LABELS[n]) for n in range(10)}
    assert places() == train | {image(100 + n): ("val", LABELS[n]) for n in range(10) if n != 3}
    assert "labels without an image: 1\n  3 (line 5 of valid.csv)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("heading", "train", "val"),
    [("split", "train", "test"), ("data set", "Training", "valid"), ("is_valid", "False", "True")],
)
def test_a_split_column_is_kept(heading, train, val, capsys):
    text = table(f"id,breed,{heading}", "{n},{label}," + train, range(4))
    text += table("", "{n},{label}," + val, range(4, 9))
    text += "9,dog,holdout\n"
    write("src", {**images_in("train"), "train.csv": text})
    assert "no known split (holdout)" in refusal(capsys, prepare)
    prepare("--split-value holdout=skip")
    assert places() == {image(n): ("train" if n < 4 else "val", LABELS[n]) for n in range(9)}


def test_a_validation_label_that_training_lacks(capsys):
    tables = {"train.csv": table("id,label", "{n},{label}", range(8))}
    write("src", {**images_in("all"), **tables, "val.csv": "id,label\n8,cat\n9,eel\n"})
    prepare()
    assert files("out/val") == {"cat/8.png": image(8)}
    assert "of a class that training lacks: 1\n  all/9.png" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("tables", "cause", "flags"),
    [
        (
            {"a.csv": table("id,breed,age", "{n},{label},3")},
            "(such as 'cat'), 'age'",
            "--label-column BREED",
        ),
        (
            {"a.csv": table("id,label,class", "{n},{label},3")},
            "(such as 'cat'), 'class'",
            "--label-column label",
        ),
        ({"a.csv": table("id,rank,label", "{n},{other},{label}")}, "id, rank", "--file-column id"),
        (
            {"a.csv": table("id,label", "{n},{label}"), "b.csv": table("id,label", "{n},{odd}")},
            "a.csv and b.csv",
            "--labels a.csv",
        ),
    ],
)
def test_an_ambiguity_names_the_flag_that_settles_it(tables, cause, flags, capsys):
    write("src", {**images_in("images"), **tables})
    message = refusal(capsys, prepare)
    assert cause in message and flags.split()[0] in message
    prepare(flags)
    assert labels() == RIGHT


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (b"3,cat\n", "images/3.png has several labels, 'dog' and 'cat', in labels.csv"),
        (b"3,dog, large\n", "line 12 of labels.csv has more than 2 cells"),
        (b'3,"dog\n4,cat\n', "line 12 of labels.csv: unexpected end of data"),
        (b"3,\x81\x8d\n", "name its encoding with --encoding"),
        (b"3," + b"x" * 200_000, "field limit"),
        (b"twin,cat\n", "could mean any of a/twin.png, images/twin.png"),
    ],
    ids=range(6),
)
def test_a_faulty_table_is_refused_by_line(more, cause, capsys):
    text = table("id,label", "{n},{label}").encode() + more
    twins = {"a/twin.png": image(20), "images/twin.png": image(21)}
    write("src", {**images_in("images"), **twins, "labels.csv": text})
    assert cause in refusal(capsys, prepare)
    assert listing() == ["src"]


def test_a_csv_beside_class_folders(capsys):
    write("src", {f"{label}/{n}.png": image(n) for n, label in enumerate(LABELS)})
    write("src", {"about.csv": table("file,clean,noisy", "{n}.png,{label},{odd}")})
    assert "--layout folders or --label-column noisy" in refusal(capsys, prepare)
    prepare("--layout folders")
    assert labels() == RIGHT
    write("src", {"about.csv": "file,fault\n1.png,blurred\n2.png,dark\n"})
    assert "'fault' of about.csv" in refusal(capsys, prepare, destination="again")


def test_the_csv_may_be_src_or_lie_elsewhere():
    write("src", {**images_in("train"), "train.csv": table("id,label", "{n},{label}")})
    prepare(source="src/train.csv")
    prepare("--labels src/train.csv", source="src/train", destination="again")
    assert labels() == labels("again") == RIGHT


def test_labels_are_only_text_and_never_merge(capsys):
    odd = ["../x", str(Path("x").resolve()), "a/b", "a_b", "a\\b", "CON", ".hidden", "..", "old~"]
    odd += ["Dog", "dog", "x" * 300, "x" * 301, "__MACOSX", "train", "val", "-1", "1", "01", "NA"]
    rows = [(f"{n}.png", odd[n // 2]) for n in range(2 * len(odd))]
    write(".", {f"src/{name}": image(n) for n, (name, _) in enumerate(rows)})
    write(".", {"src/blank.png": image(100), "secret.png": image(101)})
    with Path("src/labels.csv").open("w", newline="") as file:
        more = [("blank.png", ""), ("../secret.png", "dog")]
        csv.writer(file).writerows([("file", "label"), *rows, *more])
    prepare("--skip-missing --labels-as-written")

    assert listing() == ["out", "secret.png", "src"]
    written = labels()
    assert written.keys() == {image(n) for n in range(len(rows))}
    folders = [written[image(n)] for n in range(len(rows))]
    assert folders[::2] == folders[1::2]
    assert len(set(folders)) == len(odd)
    assert as_the_examples_see("out") == places()
    assert re.search(r"^dog \(2\) .*\(the label 'dog'\)$", capsys.readouterr().out, re.M)


def test_an_accent_has_one_form_and_other_slips_are_asked_about(capsys):
    spelt = ["café", "cafe\u0301", "café", "dog", "dog", "DOG", "dog.", "eel", "eel", "eel"]
    rows = "".join(f"{n},{label}\n" for n, label in enumerate(spelt))
    write("src", {**images_in("images"), "labels.csv": f"id,label\n{rows}"})
    advice = "--label-value DOG=dog --label-value dog.=dog"
    assert advice in refusal(capsys, prepare)
    prepare(advice)
    assert [labels()[image(n)] for n in range(10)] == ["café"] * 3 + ["dog"] * 4 + ["eel"] * 3


def test_the_index_finds_what_a_search_of_all_paths_finds():
    draw = random.Random(0)
    parts = ["a", "ab", "a b", "a-", "a0", "a.v2", "1"]

    def stem():
        return "/".join(draw.choices(parts, k=draw.randint(1, 3)))

    paths = {f"top/{stem()}.png" for _ in range(60)}
    index = Index(map(Row, paths))
    for cell in (stem() for _ in range(300)):
        expected = sorted(path for path in paths if path.endswith(f"/{cell}.png"))
        for written in (cell, f"{cell}.PNG") if expected else ():
            assert sorted(row.name for row in index.find(written, "", [])[0]) == expected


def test_a_test_image_never_stands_in_for_a_missing_one(capsys):
    images = {**images_in("train"), **images_in("test", start=10)}
    del images["train/5.png"]
    write("src", {**images, "labels.csv": table("id,label", "{n},{label}")})
    prepare()
    assert labels() == {content: label for content, label in RIGHT.items() if content != image(5)}
    assert "5 (line 7 of labels.csv)" in capsys.readouterr().out


def test_a_split_column_finds_its_images_in_their_folders():
    split = ["train"] * 6 + ["val"] * 4
    rows = [f"{n},{LABELS[n]},{split[n]}" for n in range(10)]
    images = {f"{split[n]}/{n}.png": image(n) for n in range(10)}
    write("src", {**images, "train.csv": "\n".join(["id,label,split", *rows])})
    prepare()
    assert places() == {image(n): (split[n], LABELS[n]) for n in range(10)}


SPELT = [("猫", "狗"), ("≤5mm", "≥9mm"), ("maçã", "pêra"), ("кот", "пёс"), ("5 µm", "€")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_small_table_is_decoded_as_it_was_encoded(encoding):
    for names, count in product(SPELT, (1, 2, 6, 40)):
        content = "file,label\n" + "".join(f"{n}.png,{names[n % 2]}\n" for n in range(count))
        with suppress(UnicodeEncodeError):
            assert decode(content.encode(encoding), "labels.csv", None) == content


def test_the_only_accent_may_be_far_down():
    content = "1.png,cat\n" * 30_000 + "2.png,Käfer\n"
    assert decode(content.encode(), "a", None) == decode(content.encode("cp1252"), "a", None)


@pytest.mark.parametrize("sidecars", [False, True])
def test_another_code_page_is_shown_and_can_be_named(sidecars, capsys):
    right = {image(n): ("кот", "пёс")[n % 2] for n in range(10)}
    texts = {f"images/{n}.cls": right[image(n)] for n in range(10)}
    if not sidecars:
        texts = {"labels.csv": "".join(f"{n}.png,{right[image(n)]}\n" for n in range(10))}
    write("src", {**images_in("images"), **{x: text.encode("cp1251") for x, text in texts.items()}})
    prepare(destination="guessed")
    assert re.search("(?s)êîò.*--encoding cp1251", capsys.readouterr().out)
    assert "is not cp-nothing" in refusal(capsys, prepare, "--encoding cp-nothing")
    prepare("--encoding cp1251")
    assert labels() == right


def test_our_own_escaping_is_undone():
    right = {image(n): ("+ve", "'-ve")[n % 2] for n in range(10)}
    write("src", {f"=all/@{n}.png": image(n) for n in range(10)})
    rows = [[f"=all/@{n}.png", right[image(n)], "x"] for n in range(10)]
    lines = "".join(",".join(map(spreadsheet_text, row)) + "\n" for row in rows)
    write(".", {"audit.csv": f"path,label,suggested\n{lines}"})
    write(".", {"predicted.csv": f"path,prediction,confidence\n{lines}"})
    prepare("--labels audit.csv")
    prepare("--labels predicted.csv --label-column prediction", destination="predicted")
    prepare("--labels out/manifest.csv --file-column source", destination="again")
    assert labels() == labels("predicted") == right
    assert files("again") == files("out")


def test_an_apostrophe_in_another_table_is_kept():
    write("src", {**images_in("images"), "a.csv": table("file,label", "{n}.png,'+{label}")})
    prepare()
    assert set(labels().values()) == {"'+cat", "'+dog"}


def test_an_edited_manifest_is_not_passed_over(capsys):
    write("src", {f"{label}/{n}.png": image(n) for n, label in enumerate(LABELS)})
    prepare()
    path = Path("out/manifest.csv")
    path.write_bytes(path.read_bytes().replace(b"train,cat,", b"train,dog,", 1))
    prepare(source="out", destination="again")
    assert sorted(labels("again").values()) == ["cat"] * 4 + ["dog"] * 6


@pytest.mark.parametrize(
    "value", ["a b", "it's", "-1=", "$HOME", "*.txt", "a\tb", "caf\udce9", "猫!", 'a"\\b']
)
def test_a_flag_in_advice_survives_the_shell(value):
    command = f"printf '%s\\0' {printable(flag('ignore', value))}"
    words = os.fsdecode(subprocess.check_output(["bash", "-c", command])).split("\0")[:-1]
    assert "=".join(words) == f"--ignore={value}"


def test_a_mistyped_labels_flag_is_named(capsys):
    write("src", images_in("images"))
    assert "--labels typo.csv is not a file" in refusal(capsys, prepare, "--labels typo.csv")


def test_a_closed_stdout_costs_nothing(monkeypatch):
    write("src", {**images_in("images"), "labels.csv": table("id,label", "{n},{label}")})
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", pipe)
        prepare()
    assert labels() == RIGHT

import random
from pathlib import Path

import pytest

from image_files import DataError
from support.messy_folder import write
from support.reading import assert_labelled_by_colour, scan


@pytest.fixture
def label_file():
    return write(Path("data"), "flat_val_tiny") / "val/val_annotations.txt"


@pytest.mark.parametrize("seed", range(25))
def test_a_label_file_is_read_however_it_was_saved(label_file, seed):
    draw = random.Random(seed)
    rows = [line.split("\t")[: draw.choice([2, 6])] for line in label_file.read_text().splitlines()]
    draw.shuffle(rows)
    delimiter, quote = draw.choice(["\t", ",", ", ", ";", " "]), draw.choice(["", '"'])
    name = draw.choice([str, str.lower, "images\\{}".format, lambda text: text[:-5]])
    rows = [["image", "class"], *([name(row[0]), *row[1:]] for row in rows), []]
    lines = [delimiter.join(f"{quote}{cell}{quote}" for cell in row) for row in rows]
    text = draw.choice(["\n", "\r\n", "\r"]).join(["Étiquettes", *lines])
    label_file.write_bytes(text.encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])))
    found = scan("data")
    assert len(found.val) == 12
    assert "missing" not in found.notes
    assert_labelled_by_colour(found.val, found.classes)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda rows: rows[1:], "no label for"),
        (lambda rows: [*rows, "val_0.JPEG\tfox"], "two labels"),
        (lambda rows: [*rows, "x" * 200_000], r"val_annotations\.txt.*limit \(131072\)"),
    ],
)
def test_a_gap_a_contradiction_or_an_endless_line_is_refused(label_file, edit, cause):
    label_file.write_text("\n".join(edit(label_file.read_text().splitlines())))
    with pytest.raises(DataError, match=cause):
        scan("data")


def test_listed_images_that_are_missing_are_counted(label_file):
    for number in (0, 3, 4, 9, 11):
        (label_file.parent / f"images/val_{number}.JPEG").unlink()
    found = scan("data")
    assert len(found.val) == 7
    assert "5 of the images that data/val/val_annotations.txt lists are missing" in found.notes


@pytest.mark.parametrize("columns", ["{1},{0}", "{2},{0},{1}", '"{1}";{2};"{0}"'])
def test_kaggles_file_goes_by_its_header(columns):
    file = write(Path("data"), "flat_val_kaggle") / "LOC_val_solution.csv"
    rows = [line.split(",") for line in file.read_text().splitlines()]
    file.write_text("\n".join(columns.format(*row, n or "") for n, row in enumerate(rows)))
    found = scan("data")
    assert len(found.val) == 12
    assert_labelled_by_colour(found.val, found.classes)

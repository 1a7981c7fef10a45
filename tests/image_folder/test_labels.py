"""The label files of Tiny ImageNet and of Kaggle's ImageNet, as they are published."""

import re
from pathlib import Path

import pytest

from images import DataError
from support.messy_folder import write
from support.reading import assert_labelled_by_colour, scan

TABLES = {"flat_val_tiny": "val/val_annotations.txt", "flat_val_kaggle": "LOC_val_solution.csv"}


@pytest.fixture(params=TABLES)
def table(request):
    return write(Path("data"), request.param) / TABLES[request.param]


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_table_is_read_from_any_system(table, ending, encoding):
    table.write_bytes(ending.join(table.read_text().splitlines()).encode(encoding))
    found = scan("data")
    assert len(found.val) == 12
    assert_labelled_by_colour(found.val, found.classes)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("val_3", "other").encode(),
        lambda text: text.replace(",", ";").replace("\t", ";").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: re.sub(r"([\t,]).*", r"\1", text).encode(),  # the labels are blank
        lambda text: text.replace("\t", "\t0\t").replace(",", ",0,").encode(),
    ],
)
def test_any_other_table_is_sent_to_prepare(table, edit):
    table.write_bytes(edit(table.read_text()))
    with pytest.raises(DataError, match="vision-recipes prepare"):
        scan("data")


def test_kaggles_table_is_found_where_kaggle_puts_it():
    root = write(Path("ILSVRC/Data/CLS-LOC"), "flat_val_kaggle")
    (root / "LOC_val_solution.csv").rename("LOC_val_solution.csv")
    found = scan(root)
    assert_labelled_by_colour(found.val, found.classes)

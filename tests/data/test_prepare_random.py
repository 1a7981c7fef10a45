"""Random data sets in random layouts must be either read correctly or refused."""

import csv
import io
import json
import random
from pathlib import Path

import openpyxl
import pytest

from support import refusal
from support.label_sources import Source, faults
from support.sources import manifest, prepare

CLASSES = [
    ["cat", "dog", "eel"],
    ["0", "1", "2"],
    ["Käfer", "Möwe"],
    ["bus", "car", "train"],
    ["valid", "invalid"],
    ["beaker", "test_tube", "big flask"],
    ["control", "test"],
]
SPLITS = [[None], [None], ["train", "val"], ["train", "test"], ["train", "val", "test"]]
SPELLINGS = {
    "train": ["train", "Training", "TRAIN", "seg_train", "train_set"],
    "val": ["val", "Validation", "dev", "seg_val", "val_set"],
    "test": ["test", "Testing", "TEST", "seg_test", "test_ood"],
    None: [""] * 5,
}


def write_table(source, draw, stem, headings, rows):
    order = draw.sample(range(len(headings)), len(headings))
    lines = [[line[place] for place in order] for line in (headings, *rows)]
    kind = draw.choice(["csv", "csv", "csv", "jsonl", "xlsx", "txt"])
    if kind == "jsonl":
        source.table(f"{stem}.jsonl", "", (json.dumps(dict(zip(headings, row))) for row in rows))
    elif kind == "txt":
        source.table(f"{stem}.txt", "", (" ".join(row) for row in rows))
    elif kind == "xlsx":
        book = openpyxl.Workbook()
        for line in lines:
            book.active.append([int(cell) if cell.isdecimal() else cell for cell in line])
        book.save(source.root / f"{stem}.xlsx")
    else:
        text = io.StringIO()
        csv.writer(text, delimiter=draw.choice(",;\t")).writerows(lines[draw.random() < 0.2 :])
        encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"])
        source.write(f"{stem}.csv", text.getvalue().encode(encoding))


def write_shards(source, draw, images):
    by_name, is_tar = draw.random() < 0.5, draw.random() < 0.5
    for shard in {spelt for *_, spelt in images} if by_name else [""]:
        own = [each for each in images if each[2] == shard or not by_name]
        pixels = [source.pixels(label, split) for label, split, _ in own]
        if is_tar:
            members = []
            for number, ((label, _, spelt), content) in enumerate(zip(own, pixels)):
                key = f"{number}" if by_name else f"pets/{spelt}/{number}"
                members += [(f"{key}.png", content), (f"{key}.cls", label)]
            source.tar(f"{shard or 'pets'}-000.tar", members)
        else:
            columns = {"label": [label for label, *_ in own], "set": [x for *_, x in own]}
            source.parquet(f"data/{shard or 'pets'}-000.parquet", pixels, **columns)


def write_source(source, draw):
    classes, splits, spelling = draw.choice(CLASSES), draw.choice(SPLITS), draw.randrange(5)
    images = [(x, split, SPELLINGS[split][spelling]) for split in splits for x in classes * 4]
    draw.shuffle(images)
    layout = draw.choice(["folders", "shards", "table", "table", "table"])
    if layout == "shards":
        return write_shards(source, draw, images)
    split_by = draw.choice(["folder", "column", "file"])
    top, name = draw.choice(["", "pets/"]), draw.choice(["{}", "{:04}", "IMG_{}"])
    store = "{label}" if layout == "folders" else draw.choice(["", "images", "{site}", "{label}"])
    cell = draw.choice(["{path}", "{stem}", "{stem}.png", "/old/{path}", "{stem}.PNG"])
    extra = draw.choice([None, None, "width", "license", "site", "row"])
    afresh = split_by == "folder" and "path" in cell and draw.random() < 0.5
    tables, counts = {}, {}
    for label, split, spelt in images:
        number = counts[afresh and split] = counts.get(afresh and split, 0) + 1
        site, stem = draw.choice(["north", "south"]), name.format(number)
        folder = f"{top}{spelt * (split_by == 'folder')}/{store.format(label=label, site=site)}"
        path = "/".join(filter(None, f"{folder}/{stem}.png".split("/")))
        source.image(path, label, split)
        row = {"file": cell.format(path=path, stem=stem), "label": label, "split": spelt}
        row |= {"width": "8", "license": site, "site": site, "row": str(len(images) + 1 - number)}
        tables.setdefault(spelt if split_by == "file" and spelt else "data", []).append(row)
    keys = ["file", *["label"] * (layout == "table"), *["split"] * (split_by == "column"), extra]
    keys = [key for key in keys if key and (key != "split" or splits[0])]
    words = {"file": draw.choice(["id", "image", "File Name"])}
    words["label"] = draw.choice(["label", "Class", "breed"])
    for stem, rows in tables.items():
        headings = [words.get(key, key) for key in keys]
        write_table(source, draw, stem, headings, [[row[key] for key in keys] for row in rows])


def test_the_truth_or_a_refusal(capsys):
    read = 0
    for seed in range(120):
        write_source(source := Source(Path(f"src{seed}")), random.Random(seed))
        try:
            prepare(source=source.root, destination=f"out{seed}")
        except SystemExit as ended:
            assert ended.code == 2 and not Path(f"out{seed}").exists(), seed
            continue
        assert faults(source, Path(f"out{seed}")) is None, seed
        assert len(manifest(f"out{seed}")) == source.count, seed
        read += 1
    assert read > 50  # refusing everything would pass too


@pytest.mark.parametrize("seed", range(5))
def test_groups_and_copies_stay_together_and_the_share_is_kept(seed, capsys):
    draw, source, rows = random.Random(seed), Source(Path("src")), []
    for patient in range(40):
        first = source.count + 1
        for _ in range(draw.randint(1, 4)):
            label = draw.choice(["benign", "benign", "malignant"])
            source.image(f"{source.count}.png", label)
            rows.append(f"{source.count - 1}.png,{label},p{patient}")
        source.together.append(set(range(first, source.count + 1)))
    source.write("copy.png", Path("src/0.png").read_bytes())
    rows.append(f"copy.png,{source.truth[1][0]},p39")
    source.together.append(source.together[0] | source.together[-1])
    source.table("meta.csv", "file,label,patient", rows)
    assert "--group-column patient" in refusal(capsys, prepare)
    prepare("--group-column patient")
    assert faults(source, Path("out")) is None
    for label in ("benign", "malignant"):
        splits = [row["split"] for row in manifest().values() if row["label"] == label]
        assert abs(splits.count("val") - 0.2 * len(splits)) <= 3


def test_a_given_split_that_parts_a_group(capsys):
    source = Source(Path("src"))
    for number in range(40):
        source.image(f"{'Valid' if number > 29 else 'train'}/{number}.png", number % 2)
    source.together = [set(range(first, 41, 10)) for first in range(1, 11)]
    source.table("a.csv", "id,label,case", (f"{n},{n % 2},{n % 10}" for n in range(40)))
    advice = "--split-value val=train --split-value test=train"
    assert advice in refusal(capsys, prepare, "--group-column case")
    prepare("--group-column case", advice)
    assert faults(source, Path("out")) is None

"""`prepare` on Hugging Face's parquet files and WebDataset's tar shards."""

import json
import os
import random
import sys
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support import refusal
from support.sources import files, image, labels, listing, places, prepare, write, write_tar

NAMES = ["dog", "cat"]  # not in alphabetical order
RIGHT = {image(n): NAMES[n % 2] for n in range(10)}


def write_parquet(name, numbers, names=NAMES, **columns):
    """Write a parquet file in the layout of Hugging Face's datasets library."""
    cells = [{"bytes": image(n), "path": f"{n}.png" if n % 3 else None} for n in numbers]
    columns = {"image": cells, "label": [n % 2 for n in numbers], **columns}
    table = pa.table({name: values for name, values in columns.items() if values})
    if names:
        features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        metadata = json.dumps({"info": {"features": features}})
        table = table.replace_schema_metadata({"huggingface": metadata})
    Path("src", name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, Path("src", name), row_group_size=3)


def samples(numbers, **companions):
    members = {}
    for n in numbers:
        members[f"{n}.png"] = image(n)
        for suffix, text in companions.items():
            members[f"{n}.{suffix}"] = text.replace("NAME", NAMES[n % 2]).replace("ID", str(n))
    return members


def test_parquet_with_class_names_and_a_hidden_test_set(capsys):
    write_parquet("data/train-00000-of-00002.parquet", range(5), width=[8] * 5)
    write_parquet("data/train-00001-of-00002.parquet", range(5, 10))
    write_parquet("data/test-00000-of-00001.parquet", range(10, 13), label=[-1] * 3)
    write_parquet("data/extra-00000-of-00001.parquet", range(13, 15))
    assert "data/extra-00000" in refusal(capsys, prepare)
    prepare("--split-value other=skip")
    assert labels() == RIGHT
    assert len(files("out/val")) == 2 and all(name.endswith(".png") for name in files("out"))
    printed = capsys.readouterr().out
    assert "no label: 3" in printed and "data/extra-00000" in printed


@pytest.mark.parametrize("pattern", ["{}-00000-of-00001.parquet", "default/{}/0000.parquet"])
def test_parquet_keeps_its_split(pattern):
    write_parquet(pattern.format("train"), range(4))
    write_parquet(pattern.format("validation"), range(4, 10))
    write_parquet(pattern.format("test"), [10], label=None)
    prepare()
    assert places() == {image(n): ("train" if n < 4 else "val", NAMES[n % 2]) for n in range(10)}


@pytest.mark.parametrize(
    ("names", "folders"),
    [
        (None, ["0", "1"]),
        (["crane", "crane"], ["crane (0)", "crane (1)"]),
        (["None", "a|b"], ["None", "a_b"]),
        (["", ".."], ["(0)", "_.._"]),
    ],
)
def test_parquet_classes_without_good_names_stay_apart(names, folders):
    write_parquet("train.parquet", range(10), names)
    prepare(source="src/train.parquet")
    assert labels() == {image(n): folders[n % 2] for n in range(10)}


def test_parquet_columns_can_be_chosen(capsys):
    raw = [image(n) for n in range(10)]
    kinds = [NAMES[n % 2] for n in range(10)]
    write_parquet("a.parquet", range(10, 20), None, label=None, raw=raw, kind=kinds, age=[1] * 10)
    assert "--file-column image or --file-column raw" in refusal(capsys, prepare)
    assert "--label-column kind or" in refusal(capsys, prepare, "--file-column raw")
    prepare("--file-column raw --label-column kind")
    assert labels() == RIGHT


def test_a_path_in_parquet_is_never_opened_or_written(capsys):
    secret = write(".", {"secret.png": image(100)}).resolve() / "secret.png"
    cells = [{"bytes": image(n), "path": str(secret)} for n in range(10)]
    write_parquet(
        "a.parquet", range(12), image=[*cells, {"bytes": None, "path": str(secret)}, None]
    )
    prepare()
    assert labels() == RIGHT and secret.read_bytes() == image(100)
    assert "left out, unreadable: 2" in capsys.readouterr().out


def test_faulty_parquet_is_refused(capsys, monkeypatch):
    write_parquet("small/train.parquet", range(4), label=[0, 1, 0, 7])
    assert "train.parquet has the label 7, but there are 2 classes" in refusal(capsys, prepare)
    write_parquet("large/train.parquet", range(4))
    assert "each of large, small" in refusal(capsys, prepare)
    os.truncate("src/large/train.parquet", 500)
    assert "cannot read src/large/train.parquet" in refusal(capsys, prepare)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "pip install pyarrow" in refusal(capsys, prepare)
    assert listing() == ["src"]


@pytest.mark.parametrize(
    ("companions", "flags"),
    [
        ({"cls": "NAME\n", "txt": "photograph ID", "json": '{"width": 8}'}, ""),
        ({"txt": "\ufeffNAME\r\n", "json": '{"width": 8}'}, ""),
        ({"json": '{"width": 8, "Label": "NAME"}', "txt": "photograph ID"}, ""),
        ({"json": '"NAME"'}, ""),
        ({"cls": "0", "json": '{"kind": "NAME"}'}, "--label-column kind"),
        ({"cls": "0", "name": "NAME"}, "--label-column name"),
    ],
)
def test_shards_keep_their_split_wherever_the_label_is(companions, flags):
    write_tar("src/pets-train-0000.tar", samples(range(4), **companions))
    write_tar("src/pets-train-0001.tar.gz", samples(range(4, 6), **companions))
    write_tar("src/pets-val-0000.tar", samples(range(6, 10), **companions))
    prepare(flags)
    assert places() == {image(n): ("train" if n < 6 else "val", NAMES[n % 2]) for n in range(10)}


def test_one_shard_may_hold_both_splits():
    members = samples(range(10), cls="NAME").items()
    write_tar("src/a.tar", {f"{'train' if k < '6' else 'val'}/{k}": v for k, v in members})
    prepare()
    assert places() == {image(n): ("train" if n < 6 else "val", NAMES[n % 2]) for n in range(10)}


def test_members_may_come_in_any_order_and_some_alone(capsys):
    odd = {"alone.png": image(20), "alone.txt": "a caption", "gone.cls": "cat", "._1.png": "fork"}
    members = [*samples(range(10), cls="NAME").items(), *odd.items()]
    random.Random(0).shuffle(members)
    write_tar("src/shard.tar", dict(members))
    write("folders", {f"{NAMES[n % 2]}/{n}.png": image(n) for n in range(10)})
    prepare("--skip-missing")
    printed = capsys.readouterr().out
    assert "no label: 1" in printed and "labels without an image: 1" in printed
    prepare(source="folders", destination="expected")
    assert files("out") == files("expected")


def test_a_members_name_is_only_text(capsys):
    keys = ["../../up", str(Path("root").resolve()), "a/same", "b/same", "x" * 400, "..\\back"]
    members = {}
    for n, key in enumerate(keys):
        members |= {f"{key}.png": image(n), f"{key}.cls": NAMES[n % 2]}
    write_tar("src/shard.tar", {**members, "link.cls": "cat"})
    with tarfile.open("src/shard.tar", "a") as tar:
        link = tarfile.TarInfo("link.png")
        link.type, link.linkname = tarfile.SYMTYPE, "a/same.png"
        tar.addfile(link)
    prepare(destination="deep/er/out")
    assert labels("deep/er/out") == {image(n): NAMES[n % 2] for n in range(len(keys))}
    assert len(files(".")) == len(keys) + 2  # with the shard and the manifest
    assert "link.png in shard.tar: empty, or a link" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["shard.tar", "shard.tar.gz"])
def test_a_shard_that_is_cut_anywhere_is_refused_or_read_whole(name, capsys):
    write_tar(name, samples(range(10), cls="NAME"))
    whole = Path(name).read_bytes()
    content = len(whole.rstrip(b"\0"))
    draw = random.Random(0)
    damaged = [whole[:end] for end in (0, *draw.sample(range(content), 12))]
    if name == "shard.tar":  # at a header, where tarfile sees no fault
        damaged += [whole[:8192], whole[:8192] + b"x" * 512 + whole[8704:]]
    for raw in damaged:
        write("src", {name: raw})
        assert f"cannot read src/{name}" in refusal(capsys, prepare)
        assert not Path("out").exists()


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        (samples(range(4), txt="photograph ID"), "--label-column txt"),
        (samples(range(4), json='{"a": 1, "b": 2}'), "--label-column a or --label-column b"),
        (samples(range(4), json='{"label": [1, 2]}'), "several labels"),
        (samples(range(4), json="{"), "0.json in a.tar is not JSON"),
        (samples(range(4), cls="NAME", jpg="mask"), "--file-column"),
        (samples(range(4)), "unpack the archive"),
    ],
    ids=range(6),
)
def test_shards_without_clear_labels_are_refused(members, cause, capsys):
    write_tar("src/a.tar", members)
    assert cause in refusal(capsys, prepare, source="src/a.tar")


def test_an_archive_left_beside_its_class_folders_is_not_a_shard():
    folders = {f"{NAMES[n % 2]}/{n}.png": image(n) for n in range(10)}
    write_tar(write("src", folders) / "download.tgz", folders)
    prepare()
    assert labels() == RIGHT


def test_parquet_keeps_a_split_column_and_a_class_of_minus_one():
    split = ["train"] * 6 + ["val"] * 4
    write_parquet("all.parquet", range(10), None, label=[-1, 1] * 5, split=split)
    prepare()
    assert [places()[image(n)][0] for n in range(10)] == split
    assert len(set(labels().values())) == 2


def test_a_column_headed_label_counts_before_another_with_class_names():
    write_parquet("all.parquet", range(10), label=None, camera=[0] * 5 + [1] * 5)
    table = pq.read_table("src/all.parquet").append_column("label", [NAMES * 5])
    metadata = json.dumps({"info": {"features": {"camera": {"names": ["front", "back"]}}}})
    pq.write_table(table.replace_schema_metadata({"huggingface": metadata}), "src/all.parquet")
    prepare()
    assert labels() == RIGHT


def test_a_key_ends_at_its_first_dot_if_nothing_else_pairs():
    members = samples(range(10), cls="NAME")
    write_tar("src/a.tar", {k.replace(".png", ".input.png"): v for k, v in members.items()})
    prepare()
    assert labels() == RIGHT

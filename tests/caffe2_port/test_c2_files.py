"""Databases and checkpoints, whole and damaged."""

import os
import pickle
import random
import shutil
import struct
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from torch.utils.data import DataLoader

from c2_checkpoint import read_checkpoint
from c2_databases import Database
from c2_formats import Datum
from c2_input import Records, decode, parse
from c2_mdl import _infer_network, read_blobs
from c2_networks import BLOCKS, blob_names, build_network
from support import assert_identical, load_script, messy_folder, refusal, words
from support.caffe2 import RECORDED, recorded, seeded_batch, write_mdl, write_minidb

script = load_script("caffe2_port/train.py")
make_db = load_script("caffe2_port/make_db.py")
MDL = RECORDED / "resnext18_4x2d_5.mdl"
DATUMS = Database(RECORDED / "datums_lmdb", "lmdb")


def records(database, flags=""):
    return Records(database, script.parse_args(words("--train_data null --image_size 40", flags)))


@pytest.mark.parametrize("kind", ["lmdb", "minidb"])
def test_make_db_keeps_pixels_and_the_training_class_numbers(kind):
    root = messy_folder.write(Path("data"), "class_missing_in_val")
    make_db.main(words(root / "val", "db --raw --db_type", kind))
    database = Database(Path("db"), kind)
    datums = [parse(database[index], 6) for index in range(len(database))]
    labels = [datum.label for datum in datums]
    assert database.classes == list(messy_folder.CLASSES)
    assert labels != sorted(labels) == [0, 0, 2, 2, 3, 3, 4, 4, 5, 5]
    for datum in datums:
        sources = (root / "val" / database.classes[datum.label]).iterdir()
        assert min(cv2.norm(decode(datum), cv2.imread(str(p)), cv2.NORM_INF) for p in sources) <= 1


def test_make_db_leaves_nothing_half_done_and_overwrites_nothing(capsys):
    train = messy_folder.write(Path("data"), "truncated") / "train"
    assert "cat_train_0.jpg" in refusal(capsys, make_db.main, words(train, "db"))
    assert [path.name for path in Path().iterdir()] == ["data"]
    make_db.main(words(train, "db --skip-bad-pictures"))
    assert "already there" in refusal(capsys, make_db.main, words(train, "db"))
    assert len(Database(Path("db"), "lmdb")) == 23


def test_the_three_kinds_give_the_same_records():
    plyvel = pytest.importorskip("plyvel")
    values = [DATUMS[index] for index in range(8)]
    with plyvel.DB("level", create_if_missing=True) as writer:  # still open, and so locked
        for index, value in enumerate(values):
            writer.put(struct.pack(">q", index), value)
        writer.compact_range()
        level = Database(Path("level"), "leveldb")
    for database in (level, Database(write_minidb(Path("mini"), values), "minidb")):
        assert [database[index] for index in range(len(database))] == values


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_return_the_records_that_the_main_process_does(start):
    dataset, keys = records(DATUMS), [[(index, 1)] for index in range(8)]
    expected = [batch[:2] for batch in DataLoader(dataset, batch_sampler=keys)]
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(dataset, batch_sampler=keys, num_workers=2, multiprocessing_context=start)
    assert_identical([batch[:2] for batch in loader], expected)


def test_training_crops_reach_both_ends_and_both_sides():
    y, x = np.mgrid[:256, :256].astype(np.uint8)
    datum = Datum(channels=3, height=256, width=256, data=np.stack([y, x, x]).tobytes())
    database = Database(write_minidb(Path("db"), [datum.SerializeToString()]), "minidb")
    dataset = records(database, "--image_size 255")
    corners = {tuple(dataset[0, draw][0][0, 0, :2].tolist()) for draw in range(60)}
    assert corners == {(top, left) for top in (0, 1) for left in (0, 1, 254, 255)}


def datum(label=1, **fields):
    return Datum(
        label=label, **(fields or {"channels": 1, "height": 2, "width": 2, "data": b"1234"})
    )


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"\x0a\x06\x10\x02\x22\x02\x01\x02", "not a Caffe Datum"),  # Caffe2's own TensorProtos
        (b"\xff\xff\xff", "not a Caffe Datum"),
        (datum(data=b"<html>", encoded=True), "cannot be decoded"),
        (datum(data=parse(DATUMS[5], 10).data[:3000], encoded=True), "cannot be decoded"),
        (datum(channels=3, height=10**9, width=10**9, data=b"1"), "not a picture of shape"),
        (datum(channels=1, height=1, width=9999, data=bytes(9999)), "too long and thin"),
        (datum(label=1000), "--num_labels 1000"),
        (datum(label=-1), "label -1"),
        (datum(label=0), "every record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_gets_a_short_error(bad, cause, capsys):
    bad = bad if isinstance(bad, bytes) else bad.SerializeToString()
    write_minidb(Path("db"), [datum(0).SerializeToString(), bad])
    message = refusal(capsys, script.main, words("--train_data db --db_type minidb --batch_size 2"))
    assert cause in message


def test_a_bad_record_that_the_first_look_missed_is_named_when_read(small, capsys):
    good = [datum(index % 2).SerializeToString() for index in range(40)]
    good[1] = datum(data=b"?", encoded=True).SerializeToString()
    write_minidb(Path("db"), good)
    flags = [*small[4:], *words("--train_data db --db_type minidb --workers 1")]
    assert "db, record 1: its picture cannot be decoded" in refusal(capsys, script.main, flags)


def test_a_cut_lmdb_is_refused_before_it_is_read():
    shutil.copytree(RECORDED / "datums_lmdb", "cut", copy_function=shutil.copyfile)
    os.truncate("cut/data.mdb", 100_000)
    with pytest.raises(ValueError, match="cut short"):
        Database(Path("cut"), "lmdb")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((RECORDED / "resnext18_4x2d_use_cpu_5.mdl").read_bytes(), "holds no weights"),
        (MDL.read_bytes()[:2_000_000], "cut short"),
        ((RECORDED / "dtypes.minidb").read_bytes(), "not a checkpoint of Caffe2's"),
        (struct.pack("<ii", 1, 2**31 - 1) + b"k", "does not fit"),
        (b"", "not a checkpoint"),
        (b"<html>404</html>", "not a minidb"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_checkpoint_gets_a_short_error(content, cause, capsys):
    Path("bad.mdl").write_bytes(content)
    assert cause in refusal(
        capsys, script.main, words("--train_data null --load_model_path bad.mdl")
    )


@pytest.mark.parametrize("lost", ["comp_2_conv_1_w", "conv1_w_momentum", "optimizer_iteration"])
def test_a_checkpoint_that_lacks_a_whole_record_is_refused(lost):
    blobs = {name: v for name, v in read_blobs(MDL).items() if name.rpartition("/")[2] != lost}
    with pytest.raises(ValueError, match="lacks"):
        read_checkpoint(write_mdl(Path("less.mdl"), blobs))


def test_a_damaged_minidb_is_read_or_refused_and_nothing_else():
    whole, draw, refused = (RECORDED / "dtypes.minidb").read_bytes(), random.Random(0), 0
    for _ in range(1500):
        content = bytearray(whole)
        at = draw.randrange(len(content))
        content[at : at + draw.choice([1, 4, len(whole)])] = draw.randbytes(draw.choice([0, 1, 4]))
        Path("damaged").write_bytes(content)
        try:
            blobs = read_blobs(Path("damaged"))
        except ValueError as error:
            assert "damaged" in str(error)
            refused += 1
        else:
            assert sum(values.size for values in blobs.values()) <= len(content)
    assert refused > 750


def test_half_precision_blobs_load_from_their_masters_unless_those_are_stale():
    blobs = read_blobs(MDL)
    fresh, stale = (blobs[f"gpu_0/{name}"] for name in ("conv1_w", "last_out_L10_w"))
    blobs |= {"gpu_0/conv1_w": fresh.astype(np.float16), "gpu_0/conv1_w_fp32": fresh}
    blobs |= {"gpu_0/last_out_L10_w": stale.astype(np.float16), "gpu_0/last_out_L10_w_fp32": -stale}
    weights = read_checkpoint(write_mdl(Path("half.mdl"), blobs))["state_dict"]
    assert_identical(weights["0.0.weight"], torch.tensor(fresh))
    assert_identical(weights["2.weight"], torch.tensor(stale).half().float())


@pytest.mark.parametrize("depth", BLOCKS)
def test_depth_groups_and_width_are_told_from_the_tensors(depth):
    spec = {"model": "resnext", "num_layers": depth, "num_channels": 1, "num_labels": 7}
    spec |= {"resnext_num_groups": depth % 7 + 1, "resnext_width_per_group": 3}
    with torch.device("meta"):
        network = build_network(**spec)
    tensors = network.state_dict()
    assert _infer_network({name: tensors[key] for key, name in blob_names(network).items()}) == spec


@pytest.mark.slow
def test_the_exported_model_gives_caffe2s_logits():
    load_script("caffe2_port/export.py").main(words(MDL, "model.onnx --image_size 64"))
    pixels = seeded_batch(1, "forward", 2, 64, 10)[0]
    session = onnxruntime.InferenceSession("model.onnx")
    expected = recorded("train_resnext18_4x2d")[1]["logits_after"]
    for count in (1, 2):
        data = (pixels[:count].astype(np.float32) - 128) / 128
        logits, softmax = session.run(["logits", "softmax"], {"data": data})
        np.testing.assert_allclose(logits, expected[:count], atol=1e-4 * np.abs(expected).max())
        np.testing.assert_allclose(softmax, torch.tensor(logits).softmax(1), atol=1e-6)

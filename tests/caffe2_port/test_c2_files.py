"""Databases and checkpoints, intact and damaged."""

import json
import os
import pickle
import random
import shutil
import struct
import tracemalloc
from pathlib import Path

import cv2
import lmdb
import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from torch.utils.data import DataLoader

from support import STORED, assert_identical, load_script, refusal, result, words
from support.caffe2 import (
    RECORDED,
    Database,
    Datum,
    checkpoints,
    config,
    data,
    mdl,
    models,
    network,
    recorded,
    records_of,
    script,
    seeded_batch,
    write_mdl,
    write_minidb,
)

export = load_script("caffe2_port/export.py")
read_blobs = mdl.read_blobs
MDL = RECORDED / "resnext18_4x2d_5.mdl"
DATUMS = records_of(RECORDED / "datums_lmdb")


def records(values, flags=""):
    """create_datasets' training set for these records."""
    write_minidb(Path("db"), values)
    args = config("--train_data db --db_type minidb --image_size 40", flags)
    return script.create_datasets(args)[0]


def test_a_version_1_database():
    path = STORED / "v1" / "database"
    classes, datums = Database(path, "lmdb").classes, map(data.parse, records_of(path))
    found = {classes[each.label]: data.decode(each)[0, 0].tolist() for each in datums}
    assert found == {"blue": [255, 0, 0], "red": [0, 0, 255]}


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


@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_return_the_records_that_the_main_process_does(start):
    args = config("--image_size 40 --train_data", RECORDED / "datums_lmdb")
    dataset, keys = script.create_datasets(args)[0], [[(1, index)] for index in range(8)]
    expected = list(DataLoader(dataset, batch_sampler=keys))
    dataset = pickle.loads(pickle.dumps(dataset))
    loader = DataLoader(dataset, batch_sampler=keys, num_workers=1, multiprocessing_context=start)
    assert_identical(list(loader), expected)


def test_training_crops_reach_both_ends_and_both_sides():
    y, x = np.mgrid[:256, :256].astype(np.uint8)
    datum = Datum(channels=3, height=256, width=256, data=np.stack([y, x, x]).tobytes())
    dataset = records([datum.SerializeToString()], "--image_size 255")
    corners = {tuple(dataset[draw, 0][0][0, 0, :2].tolist()) for draw in range(60)}
    assert corners == {(top, left) for top in (0, 1) for left in (0, 1, 254, 255)}


@pytest.mark.parametrize("shape", [(1, 20_000), (20_001, 1), (3, 200)])
def test_a_long_thin_image_costs_only_its_crop(shape):
    ramp = np.linspace(0, 255, max(shape)).round().astype(np.uint8)
    pixels = np.broadcast_to(ramp if shape[0] < shape[1] else ramp[:, None], shape)
    record = datum(channels=1, height=shape[0], width=shape[1], data=pixels.tobytes())
    dataset = records([record.SerializeToString()])
    tracemalloc.start()
    centre, _ = dataset[None, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
    assert centre.mean() == pytest.approx(127.5, abs=1)
    levels = [dataset[draw, 0][0].mean() for draw in range(20)]
    assert min(levels) < 64 and max(levels) > 192


def test_resize_sets_the_short_side():
    pixels = np.random.default_rng(0).integers(256, size=(3, 40, 60), dtype=np.uint8)
    record = datum(channels=3, height=40, width=60, data=pixels.tobytes()).SerializeToString()
    dataset = records([record], "--resize 40")
    np.testing.assert_array_equal(dataset[None, 0][0].transpose(2, 0, 1), pixels[:, :, 10:50])


def test_running_out_of_memory_is_not_a_bad_record(monkeypatch):
    def too_large(*_):
        cv2.resize(np.zeros((1, 1, 3)), (2**24, 2**24))

    monkeypatch.setattr(cv2, "imdecode", too_large)
    with pytest.raises(MemoryError):
        records(DATUMS)[None, 5]


def test_a_single_file_lmdb_opens_and_a_minidb_is_not_taken_for_one():
    with lmdb.open("file", subdir=False) as database, database.begin(write=True) as writer:
        writer.put(b"key", DATUMS[0])
    assert Database(Path("file"), "lmdb")[0] == DATUMS[0]
    with pytest.raises(ValueError, match="of --db-type lmdb"):
        Database(write_minidb(Path("mini"), [DATUMS[0]]), "lmdb")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"format_version": 1, "classes": ["a", ', "Expecting value"),
        ('{"format_version": 1, "names": ["a"]}', "lacks 'classes'"),
        ('{"format_version": 1, "classes": 2}', "not a list"),
        ('{"format_version": 2, "classes": ["a"]}', "newer release"),
        ('["a", "b"]', "make_db.py"),
    ],
)
def test_bad_class_names_get_a_short_error(content, cause, capsys):
    write_minidb(Path("db"), [DATUMS[0]])
    Path("db.classes.json").write_text(content)
    message = refusal(capsys, script.main, words("--train_data db --db_type minidb"))
    assert "db.classes.json" in message and cause in message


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
        (datum(data=data.parse(DATUMS[5]).data[:3000], encoded=True), "cannot be decoded"),
        (datum(channels=3, height=10**9, width=10**9, data=b"1"), "not an image of shape"),
        (datum(label=1000), "--num-labels 1000"),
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
    assert "db, record 1: its image cannot be decoded" in refusal(capsys, script.main, flags)


def test_a_finished_run_lets_go_of_its_lmdb(train, databases):
    shutil.copytree(databases[3], "test")
    train("run", "--max-steps 1 --test_data test")
    with lmdb.open("test") as database, database.begin(write=True) as writer:
        writer.delete(b"%010d" % 0)
    assert result(train("run", "--max-steps 2 --test_data test --resume"))["val_count"] == 12


def test_a_cut_lmdb_is_refused_before_it_is_read():
    shutil.copytree(RECORDED / "datums_lmdb", "cut", copy_function=shutil.copyfile)
    os.truncate("cut/data.mdb", 100_000)
    with pytest.raises(ValueError, match="cut short"):
        Database(Path("cut"), "lmdb")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ((RECORDED / "resnext18_4x2d_use_cpu_5.mdl").read_bytes(), "contains no weights"),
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
        checkpoints.read(write_mdl(Path("less.mdl"), blobs))


def test_a_damaged_minidb_is_read_or_refused_and_nothing_else():
    whole, draw, refused = (RECORDED / "dtypes.minidb").read_bytes(), random.Random(0), 0
    for _ in range(600):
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
    assert refused > 300


def test_half_precision_blobs_load_from_their_masters_unless_those_are_stale():
    blobs = read_blobs(MDL)
    fresh, stale = (blobs[f"gpu_0/{name}"] for name in ("conv1_w", "last_out_L10_w"))
    blobs |= {"gpu_0/conv1_w": fresh.astype(np.float16), "gpu_0/conv1_w_fp32": fresh}
    blobs |= {"gpu_0/last_out_L10_w": stale.astype(np.float16), "gpu_0/last_out_L10_w_fp32": -stale}
    weights = checkpoints.read(write_mdl(Path("half.mdl"), blobs)).state_dict
    assert_identical(weights["0.0.weight"], torch.tensor(fresh))
    assert_identical(weights["2.weight"], torch.tensor(stale).half().float())


@pytest.mark.parametrize("depth", models.BLOCKS)
def test_depth_groups_and_width_are_told_from_the_tensors(depth):
    spec = {"model": "resnext", "num_layers": depth, "num_channels": 1, "num_labels": 7}
    spec |= {"resnext_num_groups": depth % 7 + 1, "resnext_width_per_group": 3}
    with torch.device("meta"):
        model = network(**spec)
    tensors = model.state_dict()
    blobs = {name: tensors[key] for key, name in models.blob_names(model).items()}
    assert mdl._infer_network(blobs) == spec


def test_an_export_replaces_no_other_file(capsys):
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    foreign = helper.make_model(helper.make_graph([], "other", [value], [value]))
    for name, content in ("other.onnx", foreign.SerializeToString()), ("a.mdl", MDL.read_bytes()):
        Path(name).write_bytes(content)
        assert "not from an export" in refusal(capsys, export.main, words(MDL, name))
        assert Path(name).read_bytes() == content


@pytest.mark.slow
def test_the_exported_model_gives_caffe2s_logits():
    export.main(words(MDL, "model.onnx --image_size 64"))
    assert export.is_exported(Path("model.onnx"))
    assert b"model.py" not in Path("model.onnx").read_bytes()
    pixels = seeded_batch(1, "forward", 2, 64, 10)[0]
    session = onnxruntime.InferenceSession("model.onnx")
    description = json.loads(session.get_modelmeta().custom_metadata_map["description"])
    assert (description["image_size"], description["classes"]) == (64, list("0123456789"))
    mean, std = (
        np.float32(description[f"image_{x}_per_channel"])[:, None, None] for x in ("mean", "std")
    )
    expected = recorded("train_resnext18_4x2d")[1]["logits_after"]
    for count in (1, 2):
        images = (pixels[:count].astype(np.float32) - mean) / std
        logits, softmax = session.run(["logits", "softmax"], {"data": images})
        np.testing.assert_allclose(logits, expected[:count], atol=1e-4 * np.abs(expected).max())
        np.testing.assert_allclose(softmax, torch.tensor(logits).softmax(1), atol=1e-6)

"""The proof of the port: every number here was recorded from real Caffe2."""

import csv
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from support import ROOT, metrics, run_python, words
from support.caffe2 import (
    RECORDED,
    checkpoints,
    config,
    data,
    mdl,
    models,
    network,
    recorded,
    records_of,
    restored,
    script,
    seeded_batch,
    seeded_blob,
    write_mdl,
)
from support.caffe2_worker import recorded_batches

blob_names, read_blobs = models.blob_names, mdl.read_blobs
LAYOUTS = json.loads((RECORDED / "layouts.json").read_text())
MDL_FILES = {"train_resnext18_4x2d": RECORDED / "resnext18_4x2d_5.mdl"}
if "SHUFFLENET_MDL" in os.environ:
    MDL_FILES["train_shufflenet"] = Path(os.environ["SHUFFLENET_MDL"]).resolve()


def relative_error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()


def as_input(pixels):
    return (torch.tensor(pixels).float() - 128) / 128


@torch.no_grad()
def assert_gives_logits_after(path, meta, arrays):
    pixels, _ = seeded_batch(meta["seed"], "forward", 2, meta["flags"]["image_size"], 10)
    logits = restored(path)(as_input(pixels))
    assert relative_error(logits, arrays["logits_after"]) < 1e-4


def test_all_39_flags_parse_in_both_spellings_and_keep_their_defaults():
    flags = json.loads((RECORDED / "flags.json").read_text())
    defaults = vars(script.flags.build_parser().parse_args([]))
    changed = {"train_data", "epoch_size", "test_epoch_size", "file_store_path"}
    other_names = {"use_cpu": "device", "dtype": "precision"}
    assert len(flags) == 39
    for flag, expected in flags.items():
        assert flag[2:] in (*changed, *other_names) or defaults[flag[2:]] == expected["default"]
        value = (
            []
            if expected["type"] == "switch"
            else [str(expected["default"] or int("shard" not in flag))]
        )
        for spelling in (flag, flag.replace("_", "-")):
            explicit = script.flags.explicit_flags([spelling, *value])
            assert explicit.keys() == {other_names.get(flag[2:], flag[2:])}


@pytest.mark.parametrize("case", LAYOUTS)
def test_layout_initialisers_and_decay(case):
    layout = LAYOUTS[case]
    torch.manual_seed(0)
    model = network(**layout["flags"])
    tensors = model.state_dict(keep_vars=True)
    blobs = {name: tensors[key] for key, name in blob_names(model).items()}
    decayed = set(script.Caffe2SGD(model, 1).param_groups[0]["params"])
    assert blobs.keys() == layout["blobs"].keys()
    assert sum(weight.numel() for weight in model.parameters()) == layout["trainable_count"]
    for name, expected in layout["blobs"].items():
        blob = blobs[name]
        found = {
            "shape": list(blob.shape),
            "trained": blob.requires_grad,
            "decayed": blob in decayed,
        }
        assert found == {key: expected[key] for key in found}
        blob = blob.detach()
        if expected["fill"] == "ConstantFill":
            assert (blob == name.endswith(("_s", "_riv"))).all()
        elif expected["fill"] == "XavierFill":
            assert blob.abs().max() == pytest.approx((3 / blob[0].numel()) ** 0.5, rel=0.01)
        else:
            spread = 4 / (2 * blob.numel()) ** 0.5
            assert blob.std() == pytest.approx((2 / blob[:, 0].numel()) ** 0.5, rel=spread)


@pytest.mark.parametrize("case", sorted(path.stem for path in RECORDED.glob("forward_*.json")))
@torch.no_grad()
def test_forward_pass(case):
    meta, arrays = recorded(case)
    model = network(**meta["flags"])
    for key, name in blob_names(model).items():
        model.state_dict()[key].copy_(
            torch.tensor(seeded_blob(meta["seed"], name, meta["shapes"][name]))
        )
    images = as_input(arrays["pixels"])
    assert relative_error(model.eval()(images), arrays["logits"]) < 2e-5
    assert relative_error(model.train()(images), arrays["logits_batch_stats"]) < 1e-3


@pytest.mark.parametrize(
    "case",
    [
        "train_resnext18_4x2d",
        "train_resnet18_1x8d",
        "train_shufflenet",
        pytest.param("train_resnext18_4x2d_2dev", marks=pytest.mark.slow),
    ],
)
def test_five_steps_across_a_drop_of_the_rate(case, monkeypatch):
    meta, arrays = recorded(case)
    start = {
        n: seeded_blob(meta["seed"], n, s, meta["bias_shift"]) for n, s in meta["shapes"].items()
    }
    start |= {f"{n}_momentum": 0 * v for n, v in start.items() if not n.endswith(("_rm", "_riv"))}
    blobs = {f"gpu_3/{name}": value for name, value in start.items()}
    write_mdl(Path("start.mdl"), {**blobs, "optimizer_iteration": np.array([27])})
    flags = [word for name, value in meta["flags"].items() for word in (f"--{name}", value)]
    flags.append("--use_cpu --dtype float --load_model_path start.mdl --resume --output run")
    monkeypatch.setenv("CASE", case)
    monkeypatch.setattr(data.Data, "training_batches", recorded_batches)

    if case.endswith("2dev"):
        run_python(ROOT / "tests/support/caffe2_worker.py", *flags, "--num_epochs 32")
    else:
        script.main(words(*flags, "--num_epochs 32"))

    for moment, path in (("first", Path("first.pt")), ("last", Path(f"{case[6:]}_32.pt"))):
        ours = as_blobs(path)
        before, after = (
            np.concatenate([sample(source[name]) for name, _ in meta["sampled"]])
            for source in (start, ours)
        )
        kinds = np.repeat(
            [name.rpartition("_")[2] for name, _ in meta["sampled"]],
            [n for _, n in meta["sampled"]],
        )
        for kind in set(kinds):
            error, change = ((each - arrays[moment])[kinds == kind] for each in (after, before))
            assert np.linalg.norm(error) < 2e-2 * np.linalg.norm(change), (moment, kind)

    assert_gives_logits_after(path, meta, arrays)
    for row, step in zip(metrics(Path("run")), meta["steps"], strict=True):
        assert row["train_loss"] == pytest.approx(np.mean(step["loss"]), abs=1e-4)
        assert row["train_top1"] == pytest.approx(100 * np.mean(step["accuracy"]))
        assert (row["step"], row["lr"]) == (step["iteration"], pytest.approx(step["learning_rate"]))
    if "log_name" in meta:
        log = sorted(Path("run").glob("*.log"))[-1]
        assert log.name.split("_")[:4] == meta["log_name"].split("_")[:4]
        assert "_lr0.0005_v2_" in log.name
        lines = log.read_text().splitlines()
        assert lines[0].startswith("# Namespace(")
        assert lines[1] == (RECORDED / f"{case}.log.txt").read_text().splitlines()[1]
        last = list(csv.DictReader(lines[1:]))[-1]
        assert int(last["cumulative_input_count"]) == 32 * meta["flags"]["batch_size"]


def as_blobs(path):
    """A checkpoint's weights and momentum, under Caffe2's names."""
    model = restored(path)
    optimizer = script.Caffe2SGD(model, 0)
    optimizer.load_state_dict(checkpoints.read(path).optimizer)
    names, tensors = blob_names(model), model.state_dict()
    blobs = {name: tensors[key] for key, name in names.items()}
    for key, weight in model.named_parameters():
        blobs[f"{names[key]}_momentum"] = optimizer.state[weight]["momentum"]
    return blobs


def sample(blob):
    flat = np.asarray(blob).ravel()
    return flat[:: -(-flat.size // 32)]


@pytest.mark.parametrize("case", MDL_FILES)
def test_a_real_checkpoint_is_read_to_the_bit(case):
    meta, arrays = recorded(case)
    found = {
        name: {"dtype": str(v.dtype), "shape": list(v.shape), "crc32": zlib.crc32(v.tobytes())}
        for name, v in read_blobs(MDL_FILES[case]).items()
    }
    assert found == meta["mdl_blobs"]
    assert checkpoints.read(MDL_FILES[case]).step == 32
    assert_gives_logits_after(MDL_FILES[case], meta, arrays)
    theirs = {name.rpartition("/")[2]: v for name, v in read_blobs(MDL_FILES[case]).items()}
    for name, ours in as_blobs(MDL_FILES[case]).items():
        np.testing.assert_array_equal(ours, theirs[name])


def test_every_data_type():
    blobs, expected = read_blobs(RECORDED / "dtypes.minidb"), np.load(RECORDED / "dtypes.npz")
    assert blobs.keys() == set(expected)
    for name, values in blobs.items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_decoding_crops_and_normalising():
    meta, arrays = recorded("datums")
    for index, record in enumerate(records_of(RECORDED / "datums_lmdb")):
        image = data.decode(data.parse(record))
        assert np.abs(image.astype(int) - arrays[f"decoded_{index}"]).max() <= 1
    for size, mean, std, expected in (
        (224, [0] * 3, [1] * 3, arrays["test_crop224"]),
        (33, meta["mean"], meta["std"], arrays["test_crop33_normalised"]),
    ):
        flags = ["--image_mean_per_channel", *mean, "--image_std_per_channel", *std]
        args = config("--test_data", RECORDED / "datums_lmdb", "--image_size", size, *flags)
        loaded = data.Data(*script.create_datasets(args), args)
        ((images, labels),) = loaded.load(loaded.val_set, loaded.validation_keys())
        assert np.abs(images.numpy() - expected).max() <= 1.001 / min(std)
        assert labels.tolist() == arrays["labels"].ravel().tolist()


@pytest.mark.parametrize("shard", range(3))
def test_shard_order_also_when_split_over_steps_and_devices(shard):
    expected = recorded("datums")[0]["shard_order"][f"{shard}/3"]
    args = config("--batch_size 2 --num_gpus 2 --num_shards 3 --shard_id", shard)
    devices = [data.training_keys(8, args, device, range(5)) for device in range(2)]
    assert [index for step in zip(*devices) for ((_, index),) in step] == expected

"""The proof of the port: every number here was recorded from real Caffe2."""

import csv
import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from c2_checkpoint import read_checkpoint, restore_network
from c2_databases import Database
from c2_input import Records, decode, load, parse, training_keys
from c2_mdl import read_blobs
from c2_networks import blob_names, build_network
from c2_optimizer import Caffe2SGD
from support import ROOT, load_script, metrics, run_python, words
from support.caffe2 import RECORDED, recorded, seeded_batch, seeded_blob, write_mdl
from support.caffe2_worker import recorded_batches

script = load_script("caffe2_port/train.py")
LAYOUTS = json.loads((RECORDED / "layouts.json").read_text())
MDL_FILES = {"train_resnext18_4x2d": RECORDED / "resnext18_4x2d_5.mdl"}
if "SHUFFLENET_MDL" in os.environ:
    MDL_FILES["train_shufflenet"] = Path(os.environ["SHUFFLENET_MDL"]).resolve()


def relative_error(actual, expected):
    return np.abs(np.asarray(actual) - expected).max() / np.abs(expected).max()


def as_input(pixels):
    return (torch.tensor(pixels).float() - 128) / 128


@torch.no_grad()
def assert_gives_logits_after(checkpoint, meta, arrays):
    pixels, _ = seeded_batch(meta["seed"], "forward", 2, meta["flags"]["image_size"], 10)
    logits = restore_network(checkpoint).eval()(as_input(pixels))
    assert relative_error(logits, arrays["logits_after"]) < 1e-4


def test_all_39_flags_parse_in_both_spellings_and_keep_their_defaults():
    flags = json.loads((RECORDED / "flags.json").read_text())
    defaults = vars(script.parse_args(["--train_data", "null"]))
    changed = {"train_data", "epoch_size", "test_epoch_size", "file_store_path", "dtype", "gpus"}
    assert len(flags) == 39
    for flag, about in flags.items():
        assert defaults[flag[2:]] == about["default"] or flag[2:] in changed
        value = (
            [] if about["type"] == "switch" else [str(about["default"] or int("shard" not in flag))]
        )
        for spelling in (flag, flag.replace("_", "-")):
            assert flag[2:] in script.parse_args(["--train_data", "null", spelling, *value]).given


@pytest.mark.parametrize("case", LAYOUTS)
def test_layout_initialisers_and_decay(case):
    layout = LAYOUTS[case]
    torch.manual_seed(0)
    network = build_network(**{"model": "resnext", **layout["flags"]})
    tensors = network.state_dict(keep_vars=True)
    blobs = {name: tensors[key] for key, name in blob_names(network).items()}
    decayed = set(Caffe2SGD(network, 1, {}).param_groups[0]["params"])
    assert blobs.keys() == layout["blobs"].keys()
    assert sum(weight.numel() for weight in network.parameters()) == layout["trainable_count"]
    for name, about in layout["blobs"].items():
        blob = blobs[name]
        found = {
            "shape": list(blob.shape),
            "trained": blob.requires_grad,
            "decayed": blob in decayed,
        }
        assert found == {key: about[key] for key in found}
        blob = blob.detach()
        if about["fill"] == "ConstantFill":
            assert (blob == name.endswith(("_s", "_riv"))).all()
        elif about["fill"] == "XavierFill":
            assert blob.abs().max() == pytest.approx((3 / blob[0].numel()) ** 0.5, rel=0.01)
        else:
            spread = 4 / (2 * blob.numel()) ** 0.5
            assert blob.std() == pytest.approx((2 / blob[:, 0].numel()) ** 0.5, rel=spread)


@pytest.mark.parametrize("case", sorted(path.stem for path in RECORDED.glob("forward_*.json")))
@torch.no_grad()
def test_forward_pass(case):
    meta, arrays = recorded(case)
    network = build_network(**{k: v for k, v in meta["flags"].items() if k != "image_size"})
    for key, name in blob_names(network).items():
        network.state_dict()[key].copy_(
            torch.tensor(seeded_blob(meta["seed"], name, meta["shapes"][name]))
        )
    images = as_input(arrays["pixels"])
    assert relative_error(network.eval()(images), arrays["logits"]) < 2e-5
    assert relative_error(network.train()(images), arrays["logits_batch_stats"]) < 1e-3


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
    monkeypatch.setattr(script, "training_batches", recorded_batches)

    for moment, epochs in (("first", 28), ("last", 32)):
        if case.endswith("2dev"):
            run_python(ROOT / "tests/support/caffe2_worker.py", *flags, "--num_epochs", epochs)
        else:
            script.main(words(*flags, "--num_epochs", epochs))
        checkpoint = read_checkpoint(Path(f"{case[6:]}_{epochs}.pt"))
        names = blob_names(restore_network(checkpoint))
        ours = {name: checkpoint["state_dict"][key] for key, name in names.items()}
        ours |= {f"{names[key]}_momentum": value for key, value in checkpoint["momentum"].items()}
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

    assert_gives_logits_after(checkpoint, meta, arrays)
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
    checkpoint = read_checkpoint(MDL_FILES[case])
    assert checkpoint["step"] == 32
    assert_gives_logits_after(checkpoint, meta, arrays)


def test_every_data_type():
    blobs, expected = read_blobs(RECORDED / "dtypes.minidb"), np.load(RECORDED / "dtypes.npz")
    assert blobs.keys() == set(expected)
    for name, values in blobs.items():
        np.testing.assert_array_equal(values, expected[name], strict=True)


def test_decoding_crops_and_normalising():
    meta, arrays = recorded("datums")
    database = Database(RECORDED / "datums_lmdb", "lmdb")
    for index in range(8):
        image = decode(parse(database[index], 10))
        assert np.abs(image.astype(int) - arrays[f"decoded_{index}"]).max() <= 1
    for size, mean, std, expected in (
        (224, [0] * 3, [1] * 3, arrays["test_crop224"]),
        (33, meta["mean"], meta["std"], arrays["test_crop33_normalised"]),
    ):
        flags = ["--image_mean_per_channel", *mean, "--image_std_per_channel", *std]
        args = script.parse_args(words("--train_data null --workers 0 --image_size", size, *flags))
        keys = [[(index, None) for index in range(8)]]
        ((images, labels),) = load(Records(database, args), keys, torch.device("cpu"))
        assert np.abs(images.numpy() - expected).max() <= 1.001 / min(std)
        assert labels.tolist() == arrays["labels"].ravel().tolist()


@pytest.mark.parametrize("shard", range(3))
def test_shard_order_also_when_split_over_steps_and_devices(shard):
    expected = recorded("datums")[0]["shard_order"][f"{shard}/3"]
    flags = "--train_data null --batch_size 2 --num_gpus 2 --num_shards 3 --shard_id"
    args = script.parse_args(words(flags, shard))
    keys = [training_keys(8, args, device, step) for step in range(5) for device in range(2)]
    assert [index for ((index, _),) in keys] == expected

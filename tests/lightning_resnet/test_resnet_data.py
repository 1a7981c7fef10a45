"""The sampler, CIFAR-10's files, and images that cannot be used."""

import hashlib
import pickle
import random
import tarfile
import threading
from argparse import Namespace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10
from torchvision.transforms import v2

from support import load_script, messy_folder, refusal, result
from support.cifar import records, write_cifar
from support.resnet import data

Cifar = load_script("lightning_resnet/builtin_data.py").Cifar


def shares(count, seed, epoch, micro, passes, replicas):
    def share(rank):
        progress = Namespace(epoch_progress=Namespace(current=Namespace(processed=epoch)))
        place = {"world_size": replicas, "global_rank": rank, "fit_loop": progress}
        trainer = Namespace(accumulate_grad_batches=passes, **place)
        args = Namespace(seed=seed, micro_batch_size=micro)
        sampler = data.EpochSampler(range(count), args, trainer)
        assert {each for each, _ in sampler} == {epoch} and len(sampler) == len(list(sampler))
        return [index for _, index in sampler]

    return np.array([share(rank) for rank in range(replicas)])


@pytest.mark.parametrize("seed", range(20))
def test_the_sampler_gives_whole_steps_of_the_same_images_at_any_split(seed):
    draw = random.Random(seed)
    micro, passes, replicas = (draw.randint(1, 4) for _ in range(3))
    step, count = micro * passes * replicas, draw.randint(64, 200)
    split = shares(count, seed, 1, micro, passes, replicas)
    assert len({*split.flat}) == split.size == count - count % step

    (alone,) = shares(count, seed, 1, step, 1, 1)
    steps = np.hstack(split.reshape(replicas, -1, micro * passes))
    assert (np.sort(steps) == np.sort(alone.reshape(-1, step))).all()
    for other_seed, epoch in ((seed, 0), (seed + 1, 0), (seed + 1, 1)):
        assert (shares(count, other_seed, epoch, step, 1, 1) != alone).any()


@pytest.fixture(autouse=True)
def publisher(monkeypatch):
    """Serves tiny pickles from loopback, which torchvision takes for the published ones."""

    def md5(path):
        return hashlib.md5(path.read_bytes()).hexdigest()

    def publish():
        folder, table = Path("served", CIFAR10.base_folder), records(9, 0)
        folder.mkdir(parents=True)
        batch = {"data": table[:, 1:], "labels": table[:, 0].tolist()}
        (folder / "batch").write_bytes(pickle.dumps(batch))
        (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("abcdefghij")}))
        with tarfile.open("served/cifar.tar.gz", "w:gz") as archive:
            archive.add(folder, folder.name)
        monkeypatch.setattr(CIFAR10, "tgz_md5", md5(Path("served/cifar.tar.gz")))
        monkeypatch.setattr(CIFAR10, "meta", {**CIFAR10.meta, "md5": md5(folder / "batches.meta")})
        for name in ("train_list", "test_list"):
            monkeypatch.setattr(CIFAR10, name, [["batch", md5(folder / "batch")]])
        return table

    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory="served"))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(CIFAR10, "url", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
    yield publish
    server.shutdown()
    server.server_close()


def test_a_download_and_the_binary_layout_give_the_same_images(publisher):
    table = publisher()
    Path("binary").mkdir()
    table.tofile("binary/test_batch.bin")
    downloaded, binary = (Cifar(Path(each), False, np.asarray) for each in ("new/place", "binary"))
    assert downloaded.checksum == binary.checksum
    for index, record in enumerate(table):
        for image, label in (downloaded[index], binary[index]):
            assert label == record[0] and (image.transpose(2, 0, 1).flatten() == record[1:]).all()
    assert (downloaded.classes[0], binary.classes[0]) == ("a", "airplane")


def test_a_download_replaces_no_file_and_lands_among_no_images(publisher, folder):
    publisher()
    mine = Path("data", CIFAR10.base_folder, "batch")
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    with pytest.raises(ValueError, match="no intact copy of CIFAR-10"):
        Cifar(Path("data"), True, np.asarray)
    assert mine.read_text() == "mine"
    with pytest.raises(ValueError, match="holds image folders"):
        Cifar(folder, True, np.asarray)


def test_a_failed_download_says_what_to_do(train, capsys, monkeypatch):
    monkeypatch.setattr(SimpleHTTPRequestHandler, "log_message", lambda *_: None)
    message = refusal(capsys, train, "run", "--data cifar10 --data-dir empty")
    assert "404" in message and "--data-dir" in message


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: content[:-1], "cut short"),
        (lambda content: b"\x0a" + content[1:], "label 10"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "have changed"),
    ],
)
def test_a_changed_cifar_file_stops_a_resume(change, cause, train, capsys):
    flags = ["--data cifar10 --validation-mode none --data-dir", write_cifar(Path("data"))]
    train("run", *flags, "--max-steps 1")
    (path,) = Path("data").glob("*/data_batch_3.bin")
    path.write_bytes(change(path.read_bytes()))
    assert cause in refusal(capsys, train, "run", *flags, "--resume")


def test_a_bad_image_is_named_or_skipped_and_counted(train, capsys):
    place = messy_folder.write(Path("data"), "truncated")
    (place / "val/ant/ant_val_4.jpg").write_text("<html>")
    flags = "--imagenet-data-path data --dataloader-worker 1 --epochs 1"
    assert "cat_train_0.jpg" in refusal(capsys, train, "run", flags)
    final = result(train("run", flags, "--skip-bad-images"))
    assert (final["skipped_pictures"], final["val_count"]) == (2, 11)


@pytest.mark.parametrize("chance", [1, 0.5])
def test_floats_for_some_images_alone_are_refused(chance, train, monkeypatch, capsys):
    """Only bytes are normalised, so those images would be on another scale than the rest."""
    usual = data.train_transform
    to_floats = v2.RandomApply([v2.ToDtype(torch.float32, scale=True)], chance)
    monkeypatch.setattr(data, "train_transform", lambda args: v2.Compose([usual(args), to_floats]))
    assert "only uint8 is normalised" in refusal(capsys, train, "run")

"""The other data sets, in their publishers' formats, against torchvision's readers."""

import gzip
import hashlib
import http.server
import pickle
import shutil
import struct
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from support import assert_identical, load_script, refusal, words

main = load_script("cifar_resnet/train.py").main
load_dataset = load_script("cifar_resnet/data.py").load_dataset
cifar_files = load_script("cifar_resnet/cifar_files.py")
DRAWS = np.random.default_rng(0)
NAMES = [f"kind_{number}" for number in range(100)]


def write_mnist(folder, suffix=""):
    folder.mkdir(parents=True)
    for prefix, count in (("train", 24), ("t10k", 7)):
        arrays = {"images": DRAWS.integers(256, size=(count, 28, 28))}
        arrays["labels"] = DRAWS.integers(10, size=count)
        for kind, array in arrays.items():
            header = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            content = header + array.astype(np.uint8).tobytes()
            path = folder / f"{prefix}-{kind}-idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)
    return folder


def assert_is_torchvisions(split, theirs):
    assert_identical(split.images[:, 1, 2:30, 2:30], theirs.data)
    assert_identical(split.labels, theirs.targets)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_files_are_read_as_torchvision_reads_them(name):
    kind = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
    write_mnist(Path("data", kind.__name__, "raw"))
    train, test = load_dataset(name, Path("data"))
    assert_is_torchvisions(train, kind("data", train=True))
    assert_is_torchvisions(test, kind("data", train=False))
    assert all(theirs.startswith(ours) for ours, theirs in zip(test.classes, kind.classes))


def test_a_missing_data_set_is_downloaded_once(monkeypatch, capsys):
    served = write_mnist(Path("served").resolve(), ".gz")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=served)
    resources = [(p.name, hashlib.md5(p.read_bytes()).hexdigest()) for p in served.iterdir()]
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(datasets.MNIST, "mirrors", [f"http://127.0.0.1:{server.server_port}/"])
        monkeypatch.setattr(datasets.MNIST, "resources", resources)
        downloaded = load_dataset("mnist", Path("data"))[1]
        server.shutdown()
    assert_identical(downloaded.images, load_dataset("mnist", served)[1].images)
    assert_is_torchvisions(load_dataset("mnist", Path("data"))[1], datasets.MNIST("data", False))
    assert capsys.readouterr().out.count("downloading MNIST") == 1


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_an_idx_file_cut_anywhere_is_named(suffix):
    path = write_mnist(Path("data"), suffix) / f"t10k-images-idx3-ubyte{suffix}"
    whole = path.read_bytes()
    for length in [0, 3, 10, *DRAWS.integers(len(whole), size=20)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=path.name):
            load_dataset("mnist", Path("data"))


@pytest.mark.parametrize("place", ["parent", "itself", "archive"])
@pytest.mark.parametrize("layout", ["binary", "python"])
def test_cifar100_has_its_fine_labels(layout, place):
    pixels, labels = DRAWS.integers(256, size=(9, 3072), dtype=np.uint8), list(range(91, 100))
    folder = Path("data", f"cifar-100-{layout}")
    folder.mkdir(parents=True)
    for split in ("train", "test"):
        if layout == "python":
            batch = {"data": pixels, "fine_labels": labels, "coarse_labels": [0] * 9}
            (folder / split).write_bytes(pickle.dumps(batch, 2))
            (folder / "meta").write_bytes(pickle.dumps({"fine_label_names": NAMES}, 2))
        else:
            np.column_stack([[0] * 9, labels, pixels]).astype("u1").tofile(folder / f"{split}.bin")
            (folder / "fine_label_names.txt").write_text("\n".join(NAMES) + "\n")
    if place == "archive":
        shutil.make_archive(folder, "gztar", "data", folder.name)
        shutil.rmtree(folder)
    for split in load_dataset("cifar100", folder if place == "itself" else folder.parent):
        assert (split.labels.tolist(), split.classes) == (labels, NAMES)
        assert_identical(split.images.flatten(1), torch.tensor(pixels))


def test_the_data_set_travels_with_the_run_and_digits_are_not_mirrored():
    flags = words("--device cpu --data-dir", write_mnist(Path("data")))
    main([*flags, *words("--dataset mnist --recipe quick --batch-size 8 --max-steps 1")])
    resumed = main([*flags, "--resume"])
    assert (resumed["flags"]["dataset"], resumed["flags"]["flip"]) == ("mnist", False)
    assert main([*flags, "--evaluate", resumed["checkpoint"]])["val_loss"] == resumed["val_loss"]


@pytest.mark.parametrize("place", ["train/cat", "cat"])
def test_a_folder_of_own_images_does_not_receive_a_download(place, capsys, monkeypatch):
    monkeypatch.setattr(cifar_files, "HOST", Path("absent").resolve().as_uri())
    Path("data", place).mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(Path("data", place, "0.png"))
    assert "holds image folders" in refusal(capsys, main, words("--device cpu --data-dir data"))


def test_a_download_beside_other_data_is_announced_first(capsys, monkeypatch):
    monkeypatch.setattr(cifar_files, "HOST", Path("absent").resolve().as_uri())
    with pytest.raises(OSError, match="download failed"):
        load_dataset("cifar10", write_mnist(Path("data")))
    assert "which holds other data (t10k-images" in capsys.readouterr().out

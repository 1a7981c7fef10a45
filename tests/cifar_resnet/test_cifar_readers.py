"""Each data set in its publisher's formats. Downloads come from a server on loopback."""

import gzip
import hashlib
import http.server
import os
import pickle
import shutil
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import datasets

from support import assert_identical, load_script, refusal, words
from support.cifar import records, write_cifar

main = load_script("cifar_resnet/train.py").main
readers = load_script("cifar_resnet/readers.py")
load_dataset = readers.load_dataset
ROWS = records(7, seed=3)
DRAWS = np.random.default_rng(0)
CIFARS = {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}
NAMES = {"cifar10": readers.CLASSES, "cifar100": [f"kind {number}" for number in range(100)]}


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


def write_pickles(name, folder, monkeypatch):
    """Write ROWS to each of the data set's files, and make torchvision accept their checksums."""
    kind, fine = CIFARS[name], "fine_" if name == "cifar100" else ""
    folder.mkdir(parents=True)
    batch = pickle.dumps({"data": ROWS[:, 1:].copy(), f"{fine}labels": ROWS[:, 0].tolist()}, 2)
    for listing in "train_list", "test_list":
        files = [folder / file for file, _ in getattr(kind, listing)]
        for file in files:
            file.write_bytes(batch)
        monkeypatch.setattr(kind, listing, [(file.name, md5(file)) for file in files])
    meta = folder / kind.meta["filename"]
    meta.write_bytes(pickle.dumps({kind.meta["key"]: NAMES[name]}, 2))
    monkeypatch.setitem(kind.meta, "md5", md5(meta))


def write_binary(name, folder):
    folder.mkdir(parents=True)
    rows = ROWS
    if name == "cifar100":  # a coarse label comes first
        rows = np.insert(ROWS, 0, 19, axis=1)
        (folder / "fine_label_names.txt").write_text("\n".join(NAMES[name]) + "\n\n", "utf-8-sig")
    for stem, _ in CIFARS[name].train_list + CIFARS[name].test_list:
        rows.tofile(folder / f"{stem}.bin")


def assert_holds_the_rows(place, name="cifar10"):
    train, test = load_dataset(name, place)
    assert np.array_equal(test.images.flatten(1), ROWS[:, 1:])
    assert train.labels.tolist() == ROWS[:, 0].tolist() * len(CIFARS[name].train_list)
    assert train.classes == test.classes == NAMES[name]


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


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("[!.]*") if path.is_file()}


@pytest.fixture(autouse=True)
def host(monkeypatch):
    """A mock of the publishers' hosts, which serves `files` by name and counts its requests."""

    class Handler(http.server.BaseHTTPRequestHandler):
        requests = 0

        def do_GET(self):
            # torchvision first sends a request to look for redirects, which is not counted.
            Handler.requests += "Method" not in self.headers
            body = self.files.get(self.path[1:], b"")
            self.send_response(200 if body else 503)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    Handler.files = {}
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        address = f"http://127.0.0.1:{server.server_port}/"
        for kind in CIFARS.values():
            monkeypatch.setattr(kind, "url", address + kind.filename)
        for kind in datasets.MNIST, datasets.FashionMNIST:
            monkeypatch.setattr(kind, "mirrors", [address])
        yield Handler
        server.shutdown()


@pytest.fixture
def archive(host, monkeypatch):
    """CIFAR-10's archive of pickles, which the host serves."""
    write_pickles("cifar10", Path("source/cifar-10-batches-py"), monkeypatch)
    path = Path(shutil.make_archive("cifar-10-python", "gztar", "source"))
    host.files[path.name] = path.read_bytes()
    monkeypatch.setattr(datasets.CIFAR10, "tgz_md5", md5(path))
    return path


@pytest.mark.parametrize("place", ["parent", "itself", "archive's parent", "archive"])
@pytest.mark.parametrize(
    ("name", "folder", "packed"),
    [
        ("cifar10", "cifar-10-batches-bin", "cifar-10-binary"),
        ("cifar10", "cifar-10-batches-py", "cifar-10-python"),
        ("cifar100", "cifar-100-binary", "cifar-100-binary"),
        ("cifar100", "cifar-100-python", "cifar-100-python"),
    ],
)
def test_a_local_copy_is_read_and_left_as_it_is(name, folder, packed, place, host, monkeypatch):
    path = Path("data", folder)
    if "binary" in packed:
        write_binary(name, path)
    else:
        write_pickles(name, path, monkeypatch)
    if "archive" in place:
        path = Path(shutil.make_archive(f"data/{packed}", "gztar", "data", folder))
        shutil.rmtree(f"data/{folder}")
    before = files_in("data")
    assert_holds_the_rows(path.parent if "parent" in place else path, name)
    assert host.requests == 0 and files_in("data") == before


def test_one_downloads_while_the_others_wait(host, archive, capsys):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_holds_the_rows, [Path("data")] * 3))
    assert host.requests == capsys.readouterr().out.count("downloading CIFAR10") == 1


@pytest.mark.parametrize("fault", ["status", "cut", "changed"])
def test_a_failed_download_says_what_to_put_where_and_leaves_nothing(fault, host, archive):
    whole = archive.read_bytes()
    host.files[archive.name] = {"status": b"", "cut": whole[:-9], "changed": whole[::-1]}[fault]
    with pytest.raises(OSError, match=r"not in data.*\nSave http.*/cifar-10-python\.tar\.gz"):
        load_dataset("cifar10", Path("data"))
    assert {path.name for path in Path("data").iterdir()} <= {".download"}
    host.files[archive.name] = whole
    assert_holds_the_rows(Path("data"))


@pytest.mark.parametrize("name", ["data_batch_2", "test_batch", "batches.meta"])
def test_a_pickle_cannot_call_anything(name, host, archive):
    """A pickle that is not the publisher's is neither opened nor replaced by a download."""

    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("called",)

    Path("source/cifar-10-batches-py", name).write_bytes(pickle.dumps({"data": MakesAFolder()}))
    before = files_in("source")
    with pytest.raises(ValueError, match="differ from the publisher's"):
        load_dataset("cifar10", Path("source"))
    assert not Path("called").exists() and files_in("source") == before and host.requests == 0


@pytest.mark.parametrize("kind", ["binary", "archive", "idx", "idx.gz"])
def test_a_file_cut_anywhere_is_refused(kind, archive):
    if kind == "binary":
        path = write_cifar(Path("data"), test=1) / "cifar-10-batches-bin/test_batch.bin"
    elif kind == "archive":
        Path("data").mkdir()
        path = Path(shutil.copy(archive, "data"))
    else:
        path = write_mnist(Path("data"), kind[3:]) / f"t10k-images-idx3-ubyte{kind[3:]}"
    whole = path.read_bytes()
    for length in [0, 3, 10, *DRAWS.integers(len(whole) - 200, size=20)]:
        path.write_bytes(whole[:length])
        with pytest.raises(readers.UsageError, match="data"):
            load_dataset("mnist" if "idx" in kind else "cifar10", Path("data"))


@pytest.mark.parametrize("name", ["data_batch_5.bin", "test_batch.bin"])
def test_a_missing_batch_is_not_passed_over(name, tmp_path):
    (write_cifar(tmp_path) / "cifar-10-batches-bin" / name).unlink()
    with pytest.raises(FileNotFoundError, match=name):
        load_dataset("cifar10", tmp_path)


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_files_become_32_px_with_torchvisions_pixels_in_the_middle(name):
    kind = datasets.MNIST if name == "mnist" else datasets.FashionMNIST
    write_mnist(Path("data", kind.__name__, "raw"))
    for ours, train in zip(load_dataset(name, Path("data")), (True, False)):
        theirs = kind("data", train)
        for channel in range(3):
            assert_identical(ours.images[:, channel, 2:30, 2:30], theirs.data)
        assert ours.images.shape[1:] == (3, 32, 32)
        assert_identical(ours.labels, theirs.targets)
        assert ours.classes[0] == ("0" if name == "mnist" else "T-shirt/top")


def test_mnist_is_downloaded_once(host, monkeypatch):
    served = list(write_mnist(Path("served"), ".gz").iterdir())
    host.files.update({path.name: path.read_bytes() for path in served})
    monkeypatch.setattr(datasets.MNIST, "resources", [(path.name, md5(path)) for path in served])
    expected = load_dataset("mnist", Path("served"))[1].images
    for _ in range(2):
        assert torch.equal(load_dataset("mnist", Path("data"))[1].images, expected)
    assert host.requests == 4


def test_the_data_set_travels_with_the_run_and_digits_are_not_mirrored():
    flags = words("--device cpu --data-dir", write_mnist(Path("data")))
    main([*flags, *words("--dataset mnist --recipe quick --batch-size 8 --max-steps 1")])
    resumed = main([*flags, "--resume"])
    assert (resumed["flags"]["dataset"], resumed["flags"]["flip"]) == ("mnist", False)
    assert main([*flags, "--evaluate", resumed["checkpoint"]])["val_loss"] == resumed["val_loss"]


@pytest.mark.parametrize("place", ["train/cat", "cat"])
def test_a_folder_of_own_images_does_not_receive_a_download(place, host, capsys):
    Path("data", place).mkdir(parents=True)
    Image.new("RGB", (8, 8)).save(Path("data", place, "0.png"))
    assert "contains image folders" in refusal(capsys, main, words("--device cpu --data-dir data"))
    assert host.requests == 0

import hashlib
import http.server
import os
import pickle
import shutil
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from support import load_script
from support.cifar import records, write_cifar

cifar_files = load_script("cifar_resnet/cifar_files.py")
load_cifar = cifar_files.load_cifar
ROWS = records(7, seed=3)


def python2_pickle(rows):
    """The opcodes that Python 2 wrote for a batch: byte strings, and NumPy 1's module names."""

    def text(value):
        return b"T" + struct.pack("<i", len(value)) + value

    dtype = b"cnumpy\ndtype\n" + text(b"u1") + b"K\0K\1\x87R(K\3" + text(b"|")
    dtype += b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    )
    array += (
        b"(K\1K%cM\0\x0c\x86" % len(rows) + dtype + b"\x89" + text(rows[:, 1:].tobytes()) + b"tb"
    )
    labels = b"](" + b"".join(b"K%c" % label for label in rows[:, 0].tolist()) + b"e"
    return b"\x80\2}(" + text(b"data") + array + text(b"labels") + labels + b"u."


def python3_pickle(protocol):
    batch = {b"data": ROWS[:, 1:].copy(), b"labels": list(ROWS[:, 0].astype(np.int64))}
    return pickle.dumps(batch, protocol)


def write_batches(folder, content, suffix=""):
    folder.mkdir(parents=True, exist_ok=True)
    for stem in [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]:
        (folder / f"{stem}{suffix}").write_bytes(content)


def assert_holds_the_rows(folder):
    train, test = load_cifar(folder, "train", "test")
    assert np.array_equal(test.images.flatten(1), ROWS[:, 1:])
    assert train.labels.tolist() == ROWS[:, 0].tolist() * 5
    assert test.classes[8] == "ship"


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    """A loopback mock of the publisher's host, which counts its requests."""
    write_batches(tmp_path / "source" / "cifar-10-batches-py", python2_pickle(ROWS))
    archive = Path(shutil.make_archive("served", "gztar", "source")).read_bytes()

    class Handler(http.server.BaseHTTPRequestHandler):
        body, status, requests = archive, 200, 0

        def do_GET(self):
            Handler.requests += "Method" not in self.headers  # torchvision first seeks redirects
            time.sleep(0.2)  # lets a second downloader arrive
            self.send_response(self.status)
            self.send_header("Content-Length", str(len(archive)))
            self.end_headers()
            self.wfile.write(self.body)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cifar_files, "HOST", f"http://127.0.0.1:{server.server_port}")
        edition = cifar_files.CIFAR10._replace(md5=hashlib.md5(archive).hexdigest())
        monkeypatch.setitem(load_cifar.__kwdefaults__, "edition", edition)
        yield Handler
        server.shutdown()


@pytest.mark.parametrize("place", ["parent", "itself", "archive"])
@pytest.mark.parametrize("kind", ["bin", "python 2", 2, 4, 5])
def test_a_local_copy_is_read_with_no_network_call(kind, place, host):
    folder = Path("data", "cifar-10-batches-bin" if kind == "bin" else "cifar-10-batches-py")
    if kind == "bin":
        write_batches(folder, ROWS.tobytes(), ".bin")
    else:
        write_batches(folder, python2_pickle(ROWS) if kind == "python 2" else python3_pickle(kind))
    if place == "archive":
        name = "data/cifar-10-binary" if kind == "bin" else "data/cifar-10-python"
        shutil.make_archive(name, "gztar", "data", folder.name)
        shutil.rmtree(folder)
    assert_holds_the_rows(folder if place == "itself" else folder.parent)
    assert host.requests == 0


def test_one_downloads_while_the_others_wait(host):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(assert_holds_the_rows, [Path("data")] * 3))
    assert host.requests == 1


@pytest.mark.parametrize("fault", ["status", "cut", "changed"])
def test_a_failed_download_says_what_to_put_where_and_leaves_nothing(fault, host):
    whole = host.body
    host.status = 503 if fault == "status" else 200
    host.body = {"cut": whole[:-9], "changed": whole[::-1]}.get(fault, whole)
    with pytest.raises(OSError, match=r"not in data.*\nSave http.*/cifar-10-python\.tar\.gz"):
        load_cifar(Path("data"), "test")
    assert {path.name for path in Path("data").iterdir()} <= {".lock"}
    host.status, host.body = 200, whole
    assert_holds_the_rows(Path("data"))


def test_a_pickle_cannot_call_anything():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, ("called",)

    write_batches(Path("data"), pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(ValueError, match=r"asks for \w+\.mkdir"):
        load_cifar(Path("data"), "test")
    assert not Path("called").exists()


@pytest.mark.parametrize("suffix", ["", ".bin", ".tar.gz"])
def test_a_file_cut_anywhere_is_named(suffix, host):
    whole = {"": python2_pickle(ROWS), ".bin": ROWS.tobytes(), ".tar.gz": host.body}[suffix]
    path = Path("data", "cifar-10-python.tar.gz" if suffix == ".tar.gz" else f"test_batch{suffix}")
    path.parent.mkdir()
    for length in [0, *np.random.default_rng(0).integers(len(whole) - 200, size=20)]:
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=path.name):
            load_cifar(Path("data"), "test")


def test_a_missing_batch_is_not_passed_over(tmp_path):
    (write_cifar(tmp_path) / "cifar-10-batches-bin" / "data_batch_5.bin").unlink()
    with pytest.raises(FileNotFoundError, match="data_batch_5"):
        load_cifar(tmp_path, "train")

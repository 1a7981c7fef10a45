"""The results recorded from real Caffe2, their seeded inputs, and a writer for its files."""

import json
import zlib
from pathlib import Path

import numpy as np

from support import ROOT, load_script, words

RECORDED = ROOT / "tests" / "caffe2_port" / "recorded"
script, checkpoints, data, databases, formats, mdl, models = (
    load_script(f"caffe2_port/{name}.py")
    for name in ("train", "checkpoint", "data", "databases", "formats", "mdl", "model")
)
Database, Datum = databases.Database, formats.Datum
FIELDS = {
    "float32": (1, "float"),
    "int32": (2, "int32"),
    "int64": (10, "int64"),
    "float16": (12, "int32"),
}


def config(*flags):
    """The `args` of a command, without the values that a database or a checkpoint would supply."""
    explicit = script.flags.explicit_flags(words("--train_data null --use_cpu", *flags))
    return script.flags.parse(explicit, {"epoch_size": 1000})


def network(**flags):
    args = script.flags.parse({**flags, "device": "cpu"})
    return models.caffe2_network(args, args.num_labels)


def restored(path):
    return script.load_classifier(Path(path))[0]


def records_of(path, kind="lmdb"):
    database = Database(Path(path), kind)
    return [database[index] for index in range(len(database))]


def recorded(case):
    return json.loads((RECORDED / f"{case}.json").read_text()), np.load(RECORDED / f"{case}.npz")


# The next three functions are copies of make_golden.py's: they define Caffe2's recorded inputs.


def stream(seed, name):
    return np.random.RandomState(zlib.crc32(f"{seed}:{name}".encode()))


def seeded_blob(seed, name, shape, bias_shift=0.0):
    r = stream(seed, name)
    if name.endswith("_w"):
        value = r.standard_normal(shape) * np.sqrt(1.5 / np.prod(shape[1:]))
    elif name.endswith(("_s", "_riv")):
        value = r.uniform(0.75, 1.25, shape)
    else:
        value = r.standard_normal(shape) * 0.1
    return value.astype(np.float32) + np.float32(bias_shift if name.endswith("_b") else 0)


def seeded_batch(seed, name, count, size, num_labels):
    r = stream(seed, name)
    coarse = r.randint(0, 192, (count, 3, 4, 4))
    cell = np.arange(size) * 4 // size
    pixels = coarse[:, :, cell][:, :, :, cell] + r.randint(0, 64, (count, 3, size, size))
    return pixels.astype(np.uint8), r.randint(0, num_labels, count).astype(np.int32)


def write_minidb(path, values):
    with path.open("wb") as file:
        for index, value in enumerate(values):
            formats.write_minidb_record(file, b"%d" % index, value)
    return path


def write_mdl(path, blobs):
    def record(name, values):
        blob = formats.Blob(name=name, type="Tensor")
        blob.tensor.dims.extend(values.shape)
        kind, field = FIELDS[values.dtype.name]
        blob.tensor.data_type = kind
        values = values.view(np.uint16) if kind == 12 else values
        getattr(blob.tensor, f"{field}_data").extend(values.ravel().tolist())
        return blob.SerializeToString()

    return write_minidb(path, (record(*item) for item in blobs.items()))

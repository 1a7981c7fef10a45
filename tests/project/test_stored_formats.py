"""What a release wrote must open in every later one. Never rewrite these files: add new ones."""

import gzip
import shutil
from pathlib import Path

import numpy as np
import pytest
import torchvision

from tools.examples import EXAMPLES
from tools.plot import draw

from c2_databases import Database
from c2_input import decode, parse
from dino_cache import FeatureCache
from support import STORED, load_script, metrics, result, words
from support.tiny_model import tiny_model


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_stored_run_evaluates_resumes_and_plots(example, version, tiny_job, monkeypatch):
    monkeypatch.setattr(torchvision.models, "get_model", tiny_model)  # imagenet_elastic's network
    run = shutil.copytree(STORED / version / example, Path("run"))
    for packed in run.glob("*.gz"):
        packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
    stored, first_row = result(run), metrics(run)[0]
    main, (data, job) = load_script(f"{example}/train.py").main, tiny_job(example)
    flags = [*data, *words("--device cpu --precision fp32")]

    main([*flags, "--output", "again", "--evaluate", stored["checkpoint"]])
    assert result(Path("again"))["val_loss"] == pytest.approx(stored["val_loss"], rel=0.01)
    main([*flags, *job, *words("--output run --resume")])
    assert metrics(run)[0] == first_row
    assert metrics(run)[1]["step"] == 2 * first_row["step"]
    assert draw([run]).axes[1].lines[0].get_ydata()[0] == first_row["top1"]


def test_a_version_1_feature_cache():
    cache = FeatureCache(STORED / "v1" / "feature_cache", width=3)
    np.testing.assert_array_equal(cache.read(), np.arange(6).reshape(2, 3))
    assert cache.problems == [[1, "cannot read b.jpg: not a picture"]]


def test_a_version_1_database():
    database = Database(STORED / "v1" / "database", "lmdb")
    datums = [parse(database[index], 2) for index in range(len(database))]
    found = {database.classes[datum.label]: decode(datum)[0, 0].tolist() for datum in datums}
    assert found == {"blue": [255, 0, 0], "red": [0, 0, 255]}

import numpy as np
import pytest
import torch
from sklearn.datasets import load_digits

from vision_recipes.cli import main

from support import load_script, refusal, result, words
from support.cifar import assert_folder_holds, write_cifar


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    main(words("sample-data", folder))
    return folder


def test_each_layout_holds_scikit_learns_digits(digits):
    train, test = load_script("cifar_resnet/readers.py").load_dataset("cifar10", digits)
    source = load_digits()
    assert test.labels.tolist() == source.target[::5].tolist()
    assert len(train.labels) + len(test.labels) == len(source.target)
    shrunk = torch.nn.functional.avg_pool2d(test.images[:, 0].float(), 4).flatten()
    assert np.corrcoef(shrunk, source.images[::5].flatten())[0, 1] > 0.98

    database = load_script("caffe2_port/databases.py").Database(digits / "val_lmdb", "lmdb")
    parse = load_script("caffe2_port/data.py").parse
    labels = [parse(database[index]).label for index in range(len(database))]
    assert sorted(labels) == sorted(test.labels.tolist())

    assert_folder_holds(digits / "val", test)


def test_the_quick_recipe_learns_them(digits, tmp_path):
    flags = "--recipe quick --epochs 1 --batch-size 32 --device cpu --output . --data-dir"
    load_script("cifar_resnet/train.py").main(words(flags, digits))
    assert result(tmp_path)["top1"] > 80


def test_real_data_is_never_overwritten(tmp_path, capsys):
    batch = write_cifar(tmp_path) / "cifar-10-batches-bin" / "test_batch.bin"
    before = batch.read_bytes()
    assert "already there" in refusal(capsys, main, words("sample-data", tmp_path))
    assert batch.read_bytes() == before

import numpy as np
from torchvision.datasets import ImageFolder

from benchmarks.cifar_pictures import main

from cifar_files import load_cifar
from support import refusal, words
from support.cifar import write_cifar


def test_torchvision_reads_back_every_record(tmp_path):
    main(words(write_cifar(tmp_path), "pictures"))
    for name, split in zip(("train", "val"), load_cifar(tmp_path, "train", "test")):
        folder = ImageFolder(f"pictures/{name}")
        assert len(folder) == len(split.labels)
        for (picture, label), (path, _) in zip(folder, folder.samples):
            index = int(path[-8:-4])
            assert folder.classes[label] == split.classes[split.labels[index]]
            assert np.array_equal(picture, split.images[index].permute(1, 2, 0))


def test_a_folder_that_exists_is_refused(tmp_path, capsys):
    assert "already there" in refusal(capsys, main, words(write_cifar(tmp_path), tmp_path))

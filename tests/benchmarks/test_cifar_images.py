from benchmarks.cifar_images import main

from support import load_script, refusal, words
from support.cifar import assert_folder_holds, write_cifar

load_dataset = load_script("cifar_resnet/readers.py").load_dataset


def test_torchvision_reads_back_every_record(tmp_path):
    main(words(write_cifar(tmp_path), "images"))
    for name, split in zip(("train", "val"), load_dataset("cifar10", tmp_path)):
        assert_folder_holds(f"images/{name}", split)


def test_a_folder_that_exists_is_refused(tmp_path, capsys):
    assert "already exists" in refusal(capsys, main, words(write_cifar(tmp_path), tmp_path))

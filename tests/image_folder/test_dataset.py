import pickle
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from image_folder import (
    PictureDataset,
    list_unlabelled,
    readable,
    train_transform,
    unlabelled_batches,
    val_transform,
)
from support import assert_identical
from support.messy_folder import CAT, put, write
from support.reading import names, scan


@pytest.mark.parametrize("transform", [train_transform(8), val_transform(8)])
@pytest.mark.parametrize("state", ["truncated", "empty_file", "web_page_named_jpg", "broken_link"])
def test_a_bad_image_is_named_or_skipped_and_counted(state, transform):
    def read_all(skip):
        found = scan("data", skip)
        skipped = set(found.skipped) if skip else None
        loader = DataLoader(PictureDataset(found.train, transform), 5)
        return sum(len(readable(batch, skipped)[1]) for batch in loader), len(skipped)

    write(Path("data"), state)
    with pytest.raises(
        (OSError, ValueError), match=r"cat/(cat_train_0|link)\.jpg.*--skip-bad-images"
    ):
        read_all(skip=False)
    assert read_all(skip=True) == (24 if state == "broken_link" else 23, 1)


def test_augmentation_follows_seed_epoch_and_index_alone(folder):
    dataset = PictureDataset(scan(folder).train, train_transform(32), seed=1)
    state = torch.get_rng_state()
    first = dataset[3, 5][0]
    assert_identical(torch.get_rng_state(), state)
    torch.rand(1)
    assert_identical(pickle.loads(pickle.dumps(dataset))[3, 5][0], first)
    assert not torch.equal(dataset[4, 5][0], first)


def test_files_left_out_of_a_prediction_are_counted_on_standard_error(capsys):
    for name in ("b.jpg", "more/a.png", "../alone.png"):
        put(Path("photos/more/..", name), CAT)
    for name in ("1.mov", "more/2.MOV", "notes.txt", ".DS_Store"):
        put(Path("photos", name), b"other")
    places = [Path("photos"), Path("alone.png").absolute()]
    ((paths, images),) = unlabelled_batches(places, val_transform(8), skip_bad=False)
    assert paths == [Path("photos/b.jpg"), Path("photos/more/a.png"), places[1]]
    assert images.shape == (3, 3, 8, 8)
    assert capsys.readouterr() == ("", "note: other files in photos, left out: 2 .mov, 1 .txt\n")
    assert names(list_unlabelled(places, skip_bad=False)) == [str(path) for path in paths]


def test_a_prediction_needs_a_readable_image():
    put(Path("photos/a.jpg"), b"<html>404</html>")
    with pytest.raises(ValueError, match="no image is readable"):
        list(unlabelled_batches([Path("photos")], val_transform(8), skip_bad=True))
    with pytest.raises(FileNotFoundError, match="no image at absent"):
        list_unlabelled([Path("absent")], skip_bad=True)

import pickle
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms

from image_files import DataError, Preprocessing, UnreadableImage
from image_folder import CropAndFlip, ImageDataset, follows, labels_of, path_of, to_input
from support import assert_identical
from support.messy_folder import VICTIM, write
from support.reading import CPU, loader, read_all, scan

SMALL = Preprocessing.default(8)
BLACK = torch.zeros(3, 4, 4, dtype=torch.uint8)


def stock(folder, preprocessing=SMALL):
    """torchvision's ImageFolder with the usual validation transform."""
    steps = [
        transforms.Resize(preprocessing.resize),
        transforms.CenterCrop(preprocessing.image_size),
        transforms.ToTensor(),
        transforms.Normalize(preprocessing.mean, preprocessing.std),
    ]
    return datasets.ImageFolder(folder, transforms.Compose(steps))


@pytest.mark.parametrize("transform", [CropAndFlip(8), SMALL.crop])
@pytest.mark.parametrize("state", ["truncated", "empty_file", "web_page_named_jpg", "broken_link"])
def test_a_bad_image_is_named_or_skipped_and_counted(state, transform):
    write(Path("data"), state)
    with pytest.raises(UnreadableImage, match=r"cat/(cat_train_0|link)\.jpg.*--skip-bad-images"):
        read_all(scan("data").train, transform)
    train = scan("data", skip_bad_images=True).train
    batch, skipped = read_all(train, transform, skip_bad=True)
    assert (len(batch.images), len(skipped)) == (24 if state == "broken_link" else 23, 1)
    assert batch.labels.tolist() == train.labels[batch.indices].tolist()


@pytest.mark.parametrize("state", ["truncated", "empty_file", "web_page_named_jpg"])
def test_a_bad_image_in_torchvisions_folder_is_treated_alike(state):
    dataset = Subset(stock(write(Path("data"), state) / "train"), [8, 9])
    with pytest.raises(UnreadableImage, match=r"cat_train_0\.jpg.*--skip-bad-images"):
        list(loader(dataset).batches([[0]]))
    skipping = loader(dataset, skip_bad=True)
    empty, whole = skipping.batches([[0], [0, 1]])
    assert (len(empty.images), whole.indices.tolist(), len(skipping.skipped)) == (0, [1], 1)
    assert_identical(skipping.sample(), whole.images)


class Draws:
    """An image of one number from each generator that a transform may use."""

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return torch.tensor([[[torch.rand(1).item(), np.random.rand(), random.random()]]]), 0


@pytest.mark.parametrize("workers", [0, 1])
def test_draws_follow_seed_draw_and_index_alone_and_spare_the_callers(workers):
    def seed_all(seed):
        torch.manual_seed(seed)
        np.random.seed(seed)
        random.seed(seed)

    seed_all(7)
    with loader(Draws(), seed=1, workers=workers) as opened:
        first, second = opened.batches([[(3, 5), (4, 5)], [(3, 6), (3, 5)]])
    after = Draws()[0][0]
    seed_all(7)
    assert_identical(after, Draws()[0][0])
    seed_all(int(np.random.SeedSequence([1, 3, 5]).generate_state(1)[0]))
    assert_identical(first.images[0], Draws()[0][0])
    assert_identical(second.images[1], first.images[0])
    assert (first.images[1] != first.images[0]).all() and (
        second.images[0] != first.images[0]
    ).all()


def test_a_dataset_survives_the_journey_to_a_spawned_worker(folder):
    dataset = ImageDataset(scan(folder).train, CropAndFlip(32))
    batches = [
        next(loader(each).batches([[(3, 5)]]))
        for each in (dataset, pickle.loads(pickle.dumps(dataset)))
    ]
    assert_identical(*batches)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("count", [1, 13])
def test_the_model_gets_from_our_dataset_what_it_gets_from_torchvisions(folder, workers, count):
    inputs = []
    for dataset in (ImageDataset(scan(folder).val, SMALL.crop), stock(folder / "val")):
        with loader(dataset, workers=workers) as opened:
            (batch,) = opened.batches([range(count)])
        assert batch.images.shape == (count, 3, 8, 8)
        inputs.append(to_input(batch.images, CPU, SMALL))
        assert inputs[-1].is_contiguous(memory_format=torch.channels_last)
        assert batch.labels.tolist() == labels_of(dataset)[:count].tolist()
        assert follows(dataset, SMALL)
        assert not follows(dataset, SMALL._replace(resize=12))
    torch.testing.assert_close(*inputs)


def test_a_batch_may_mix_images_that_a_transform_has_copied_with_those_it_has_not(folder):
    sometimes = transforms.RandomApply([lambda image: image.contiguous()])
    train = scan(folder).train
    mixed, _ = read_all(train, transforms.Compose([CropAndFlip(8), sometimes]))
    assert_identical(mixed.images, read_all(train)[0].images)


@pytest.mark.parametrize(
    ("sample", "cause"),
    [
        ((BLACK, 0.5), "labels must be class indices"),
        ((BLACK, torch.tensor([0.0, 1.0])), "labels must be class indices"),
        ((BLACK, "cat"), "labels must be class indices"),
        ((BLACK, float("nan")), "labels must be class indices"),
        ((BLACK, -1), "from 0 to 5"),
        ((BLACK, 6), "from 0 to 5"),
        ((BLACK[:, :2], 0), "differ in shape"),
        ((BLACK.float(), 0), "differ in shape or type"),
        ((BLACK.long(), 0), "normalised floats, or RGB in uint8"),
        ((BLACK.numpy(), 0), "a PIL image or a"),
        ({"image": BLACK, "label": 0}, r"\(image, label\) pairs"),
    ],
)
def test_a_mistake_in_a_dataset_is_never_skipped_as_a_bad_image(sample, cause):
    with pytest.raises(DataError, match=cause) as refusal:
        list(loader([(BLACK, torch.tensor(1)), sample], skip_bad=True).batches([[0, 1]]))
    assert "skip" not in str(refusal.value)


@pytest.mark.parametrize(("dataset", "cause"), [([], "empty"), (iter([]), "map-style")])
def test_a_dataset_needs_a_length_above_zero(dataset, cause):
    with pytest.raises(DataError, match=cause):
        loader(dataset)


def test_labels_and_paths_of_any_dataset(folder):
    theirs = stock(folder / "train")
    for dataset in (theirs, ImageDataset(scan(folder).train, SMALL.crop)):
        part = Subset(dataset, [23, 8])
        assert (labels_of(part).tolist(), path_of(part)(1)) == ([5, 2], folder / VICTIM)
    theirs.target_transform = lambda label: label // 3
    assert labels_of(theirs).tolist() == [0] * 12 + [1] * 12
    tensors = TensorDataset(torch.zeros(2, 3, 4, 4), torch.tensor([4, 1]))
    assert (labels_of(tensors).tolist(), path_of(tensors)) == ([4, 1], None)
    assert not follows(tensors, SMALL)

import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision

from cifar_batches import EpochBatches, normalise
from cifar_files import Split, load_cifar
from cifar_flags import RECIPES
from cifar_machine import choose_precision
from cifar_model import WhiteningStem, build_model
from cifar_optim import MuonSGD, learning_rate, orthogonalise, parameter_groups, set_learning_rate
from cifar_validation import score_share
from support import assert_identical, load_script, words

train = load_script("cifar_resnet/train.py")


def flags(*parts):
    return train.parse_args(words(*parts))


@pytest.mark.parametrize("recipe", ["quick", "standard", "best"])
def test_ten_outputs_and_every_kernel_position_learns(recipe):
    model = build_model(RECIPES[recipe].widths, 10)
    logits = model(torch.randn(4, 3, 32, 32))
    F.cross_entropy(logits, torch.arange(4)).backward()
    assert logits.shape == (4, 10)
    filters = [p for p in model.parameters() if p.requires_grad and p.ndim == 4]
    assert [bool(p.grad.abs().sum((0, 1)).all()) for p in filters] == [True] * 9


def test_the_original_recipe_is_torchvisions_network_with_the_originals_settings():
    args = flags("--recipe original")
    torchvision.models.resnet18(num_classes=10).load_state_dict(build_model((), 10).state_dict())
    assert (args.epochs, args.global_batch_size, args.momentum) == (5, 256, 0.9)
    assert {learning_rate(args, step, 9) for step in range(9)} == {0.001}


def test_the_stem_whitens():
    torch.manual_seed(0)
    images = torch.randn(200, 1, 32, 32) + 0.5 * torch.randn(200, 3, 32, 32) + 1
    stem = WhiteningStem()
    stem.fit(images)
    values = stem(images)[:, :12].transpose(0, 1).flatten(1)
    torch.testing.assert_close(values.cov(), torch.eye(12), atol=0.03, rtol=0)
    assert values.mean(1).abs().max() < 0.01


@pytest.mark.parametrize("recipe", ["quick --optimizer sgd", "original"])
def test_without_muon_the_optimizer_is_torchs_sgd(recipe):
    ours = build_model((8, 8, 8), 10).double()
    theirs = copy.deepcopy(ours)
    images = torch.randn(4, 3, 32, 32).double()
    for model, kind in ((ours, MuonSGD), (theirs, torch.optim.SGD)):
        optimizer = kind(parameter_groups(model, flags("--recipe", recipe)))
        for rate in (0.1, 0.3, 0.2):
            set_learning_rate(optimizer, rate)
            optimizer.zero_grad()
            F.cross_entropy(model(images), torch.arange(4)).backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_orthogonalising_keeps_the_directions_and_evens_their_lengths():
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(8, 40), full_matrices=False)
    lengths = left.T @ orthogonalise(left * torch.logspace(0, -1.3, 8) @ right) @ right.T
    torch.testing.assert_close(lengths, lengths.diag().diag(), atol=1e-4, rtol=0)
    assert 0.6 < lengths.diag().min() < lengths.diag().max() < 1.3


def test_flags_override_the_recipe_and_the_rate_is_its_peak():
    args = flags("--recipe quick --lr 2 --epochs 7")
    assert (args.epochs, args.widths) == (7, RECIPES["quick"].widths)
    assert [learning_rate(args, step, 4) for step in range(4)] == [2, 1.5, 1, 0.5]
    args = flags("--lr 2 --optimizer sgd")
    rates = [learning_rate(args, step, 5) for step in range(5)]
    assert rates == [1, 2, 1.5, 1, 0.5]


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_share_out_each_batch_and_no_picture_comes_twice(seed):
    draw = random.Random(seed)
    count, world_size = draw.randint(20, 200), draw.randint(1, 5)
    args = flags("--seed", seed)
    args.global_batch_size = size = draw.randint(world_size, 20)
    batches = EpochBatches(Split(None, torch.zeros(count), []), args, epoch=1)
    seen = []
    for batch in range(count // size):
        shares = [batches.share(batch, rank, world_size) for rank in range(world_size)]
        assert sorted(torch.cat(shares).tolist()) == sorted(batches.share(batch, 0, 1).tolist())
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        seen += torch.cat(shares).tolist()
    assert len(set(seen)) == len(seen) == count - count % size


def test_augmentation_is_a_flip_and_a_crop_that_change_with_the_epoch(cifar):
    (data,) = load_cifar(cifar, "train")
    first, second = (EpochBatches(data, flags("--recipe best"), epoch) for epoch in (1, 2))
    assert not torch.equal(first.order, second.order)
    assert not torch.equal(first.corners, second.corners)
    assert torch.equal(first.flipped, ~second.flipped)
    images, labels = first.load(first.order)
    assert torch.equal(labels, data.labels[first.order])
    for image, index in zip(images, first.order):
        picture = normalise(data.images[index, None])[0]
        picture = picture.flip(2) if first.flipped[index] else picture
        padded = torchvision.transforms.functional.pad(picture, 2, padding_mode="reflect")
        top, left = first.corners[index]
        assert_identical(image, padded[:, top : top + 32, left : left + 32])


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
@pytest.mark.parametrize("mistakes", [0, 7])
def test_every_picture_is_scored_once_even_with_all_mistakes_in_one_share(world_size, mistakes):
    class ReadsTheAnswer(torch.nn.Module):
        def forward(self, images):
            return F.one_hot(((images[:, 0, 0, 0] + 1) * 127.5).round().long(), 10).float()

    labels = torch.arange(307) % 10
    images = labels.byte().view(-1, 1, 1, 1).repeat(1, 3, 32, 32)
    images[307 - mistakes :] += 1
    test = Split(images, labels, [])
    shares = [score_share(ReadsTheAnswer(), test, "fp32", r, world_size) for r in range(world_size)]
    _, hits, _, count = sum(meter.sums for meter in shares).tolist()
    assert (hits, count) == (307 - mistakes, 307)


@pytest.mark.parametrize(
    ("features", "expected"),
    [({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16"), ({"avx512_f": True}, "fp32")],
)
def test_auto_takes_bf16_only_where_it_is_native(features, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features, raising=False)
    assert choose_precision("auto", torch.device("cpu")) == expected


def test_the_speedrun_holds_its_peak_and_then_falls_to_zero():
    args = flags("--recipe speedrun --lr 3")
    assert [learning_rate(args, step, 5) for step in range(5)] == pytest.approx([3, 3, 3, 2, 1])


def test_tta_is_the_mean_of_six_views_and_may_be_kept_for_the_unsure_images():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))
    model[1].weight.data *= 10
    test = Split(torch.randint(256, (150, 3, 32, 32)).byte(), torch.randint(10, (150,)), [])
    images = normalise(test.images)
    padded = F.pad(images, [1] * 4, mode="reflect")
    crops = [padded[..., :32, :32], images, padded[..., 2:, 2:]]
    mean = sum(model(crop) + model(crop.flip(3)) for crop in crops) / 6
    ranked = model(images).sort().values
    unsure = ranked[:, -1:] - ranked[:, -2:-1] < 2
    assert 0 < unsure.sum() < 150
    for selective, logits in ((False, mean), (True, torch.where(unsure, mean, model(images)))):
        scores = score_share(model, test, "fp32", 0, 1, True, selective).scores()
        assert scores.loss == pytest.approx(F.cross_entropy(logits, test.labels).item(), rel=1e-5)

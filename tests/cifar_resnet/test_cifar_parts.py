import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision

from support import assert_identical, load_script, words

train = load_script("cifar_resnet/train.py")
orthogonalise = load_script("cifar_resnet/optimizer.py").orthogonalise
WhiteningStem = load_script("cifar_resnet/model.py").WhiteningStem
learning_rate, normalise = train.learning_rate, train.normalise


def flags(*parts):
    return train.flags.parse(words("--device cpu", *parts), {})


def blank_data(count, args):
    images = torch.zeros(count, 3, 32, 32, dtype=torch.uint8)
    split = train.Split(images, torch.zeros(count, dtype=torch.int64), ["one"])
    return train.Data(split, split, args)


@pytest.mark.parametrize("recipe", ["quick", "standard", "best"])
def test_ten_outputs_and_every_kernel_position_learns(recipe):
    model = train.create_model(flags("--recipe", recipe), 10)
    logits = model(torch.randn(4, 3, 32, 32))
    F.cross_entropy(logits, torch.arange(4)).backward()
    assert logits.shape == (4, 10)
    filters = [p for p in model.parameters() if p.requires_grad and p.ndim == 4]
    assert [bool(p.grad.abs().sum((0, 1)).all()) for p in filters] == [True] * 9


def test_the_original_recipe_is_torchvisions_network_with_the_originals_settings():
    args = flags("--recipe original")
    ours = train.create_model(args, 10).state_dict()
    torchvision.models.resnet18(num_classes=10).load_state_dict(ours)
    assert (args.epochs, args.global_batch_size, args.momentum) == (5, 256, 0.9)
    assert {learning_rate(args, step, 9) for step in range(9)} == {0.001}


@pytest.mark.parametrize(
    ("device", "version", "padding", "is_channels_last"),
    [
        ("cpu", "2.13", 1, True),
        ("cuda", "2.13", 0, True),
        ("cuda", "2.13", 1, False),
        ("cuda", "2.14", 1, True),
        ("mps", "2.14", 0, False),
    ],
)
def test_channels_last_is_left_out_where_its_gradients_are_wrong(
    device, version, padding, is_channels_last, monkeypatch
):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion(version))
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.AvgPool2d(3, 2, padding))
    features = train.with_fast_layout(model, device)(normalise(torch.zeros(2, 3, 32, 32).byte()))
    assert features.is_contiguous(memory_format=torch.channels_last) == is_channels_last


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
    ours = train.build_model((8, 8, 8), 10).double()
    theirs = copy.deepcopy(ours)
    images = torch.randn(4, 3, 32, 32).double()
    for model, kind in ((ours, train.MuonSGD), (theirs, torch.optim.SGD)):
        optimizer = kind(train.parameter_groups(model, flags("--lr 0.1 --recipe", recipe)))
        for factor in (1, 3, 0.5):
            for group in optimizer.param_groups:
                group["lr"] *= factor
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
    assert (args.epochs, args.widths) == (7, [32, 64, 128])
    assert [learning_rate(args, step, 4) for step in range(4)] == [2, 1.5, 1, 0.5]
    args = flags("--lr 2 --optimizer sgd")
    rates = [learning_rate(args, step, 5) for step in range(5)]
    assert rates == [1, 2, 1.5, 1, 0.5]


@pytest.mark.parametrize("seed", range(10))
def test_explicit_flags_win_over_saved_ones_and_those_over_the_recipe(seed):
    draw = random.Random(seed)
    names = ["epochs", "global_batch_size", "learning_rate", "momentum"]
    recipe = draw.choice(list(train.flags.RECIPES))
    saved, explicit = ({name: draw.randint(20, 99) for name in draw.sample(names, 2)} for _ in "12")
    argv = [f"--{name.replace('_', '-')}={value}" for name, value in explicit.items()]
    args = train.flags.parse(argv, {"recipe": recipe, **saved})
    assert (
        vars(args).items() >= {**train.flags.RECIPES[recipe]._asdict(), **saved, **explicit}.items()
    )


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_share_out_each_batch_and_no_image_comes_twice(seed):
    draw = random.Random(seed)
    count, world_size = draw.randint(20, 200), draw.randint(1, 5)
    size = draw.randint(world_size + 1, 20)
    args = flags("--seed", seed, "--global-batch-size", size)
    plan = train.EpochPlan(blank_data(count, args), args, epoch=1)
    seen = []
    for batch in range(count // size):
        shares = [plan.shard(batch, rank, world_size) for rank in range(world_size)]
        assert sorted(torch.cat(shares).tolist()) == sorted(plan.shard(batch, 0, 1).tolist())
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        seen += torch.cat(shares).tolist()
    assert len(set(seen)) == len(seen) == count - count % size


def test_augmentation_is_a_flip_and_a_crop_that_change_with_the_epoch(cifar):
    args = flags("--recipe best --global-batch-size 60 --data-dir", cifar)
    data = train.Data(*train.create_datasets(args), args)
    first, second = (train.EpochPlan(data, args, epoch) for epoch in (1, 2))
    assert not torch.equal(first.order, second.order)
    assert not torch.equal(first.corners, second.corners)
    assert torch.equal(first.flipped, ~second.flipped)
    batch = first.batch(first.order)
    assert torch.equal(batch.labels, data.train.labels[first.order])
    for image, index in zip(train.augment(batch, args), first.order):
        source = normalise(data.train.images[index, None])[0]
        source = source.flip(2) if first.flipped[index] else source
        padded = torchvision.transforms.functional.pad(source, 2, padding_mode="reflect")
        top, left = first.corners[index]
        assert_identical(image, padded[:, top : top + 32, left : left + 32])


@pytest.mark.parametrize("world_size", [1, 2, 3, 5])
def test_every_image_is_scored_once_among_the_same_neighbours(world_size):
    data = blank_data(307, flags())
    chunks = [each for r in range(world_size) for each in data.validation_chunks(r, world_size)]
    expected = [list(range(307))[start : start + 100] for start in range(0, 307, 100)]
    assert sorted(chunk.tolist() for chunk in chunks) == expected


def test_the_speedrun_holds_its_peak_and_then_falls_to_zero():
    args = flags("--recipe speedrun --lr 3")
    assert [learning_rate(args, step, 5) for step in range(5)] == pytest.approx([3, 3, 3, 2, 1])


def test_tta_is_the_mean_of_six_views_and_may_be_kept_for_the_unsure_images():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3072, 10))
    model[1].weight.data *= 10
    images = normalise(torch.randint(256, (150, 3, 32, 32)).byte())
    padded = F.pad(images, [1] * 4, mode="reflect")
    crops = [padded[..., :32, :32], images, padded[..., 2:, 2:]]
    mean = sum(model(crop) + model(crop.flip(3)) for crop in crops) / 6
    ranked = model(images).sort().values
    unsure = ranked[:, -1:] - ranked[:, -2:-1] < 2
    assert 0 < unsure.sum() < 150
    for selective, logits in ((False, mean), (True, torch.where(unsure, mean, model(images)))):
        torch.testing.assert_close(train.logits_with_tta(model, images, selective), logits)

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import StandardScaler
from torch import nn

from support import load_script, refusal, words

lesson = load_script("dino_linear/minimal.py")


def clusters(count, seed):
    """Overlapping classes, in features of very different scales."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 4
    features = 2 * torch.eye(4, 6)[labels] + torch.randn(count, 6, generator=generator)
    return features * torch.logspace(-1, 0.5, 6), labels


@pytest.mark.parametrize("count", [9, 200])  # fewer images than k, and more
def test_knn_votes_as_scikit_learn_does(count):
    features, labels = clusters(count, 0)
    queries, _ = clusters(300, 1)
    reference = KNeighborsClassifier(
        min(20, count), metric="cosine", weights=lambda distances: np.exp((1 - distances) / 0.07)
    ).fit(features.numpy(), labels.numpy())
    votes = lesson.knn_votes(queries, features, labels)
    shares = votes / votes.sum(1, keepdim=True)
    np.testing.assert_allclose(shares, reference.predict_proba(queries.numpy()), atol=1e-4)


def test_the_probe_converges_to_logistic_regression():
    features, labels = clusters(200, 0)
    queries, _ = clusters(50, 1)
    scaler = StandardScaler().fit(features.numpy())
    reference = LogisticRegression(C=1e6, tol=1e-8, max_iter=1000)
    reference.fit(scaler.transform(features.numpy()), labels.numpy())
    args = Namespace(epochs=300, batch_size=200, lr=1.0)
    probe = lesson.train_probe(lesson.standardise(features, features), labels, args)
    actual = probe(lesson.standardise(queries, features)).softmax(1).detach()
    expected = reference.predict_proba(scaler.transform(queries.numpy()))
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.fixture
def backbone(monkeypatch):
    """Its features are an image's mean colour, which dropout would spoil in training mode."""
    network = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(1.0))
    monkeypatch.setattr(lesson, "create_backbone", lambda size: network)
    return network


def test_the_frozen_backbone_sees_each_image_once(backbone, folder):
    seen = []
    backbone.register_forward_hook(lambda module, images, features: seen.append(features))
    lesson.main(words(folder, "--image-size 28 --epochs 3"))
    splits = lesson.load_folders(folder, 28)
    expected = torch.stack([image.mean((1, 2)) for split in splits for image, _ in split])
    torch.testing.assert_close(torch.cat(seen), expected)


def test_an_unreadable_image_is_named(backbone, folder, capsys):
    shutil.copytree(folder, "data")
    Path("data/val/ant/page.jpg").write_text("<html>")
    assert "page.jpg" in refusal(capsys, lesson.main, words("data --image-size 28"))

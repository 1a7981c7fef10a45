"""A classifier small enough to train in milliseconds, which takes ResNet-18's name in tests."""

from torch import nn


def tiny_model(_name, num_classes, norm=True):
    """Its last BatchNorm sees one pixel, as a ResNet's does at 32 px."""
    normed = nn.BatchNorm2d if norm else nn.Identity
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, stride=2), normed(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Conv2d(8, 16, 1), normed(16), nn.ReLU(), nn.Flatten()),
        *(nn.Dropout(0.1 if norm else 0), nn.Linear(16, num_classes)),
    )

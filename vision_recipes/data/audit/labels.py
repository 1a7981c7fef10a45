"""Find labels that are likely to be wrong, by cross-validating a linear classifier.

The images are divided into ten folds. Logistic regression on the embedded features (see
neighbours.py) predicts each fold from the other nine, so it has seen neither the image nor a copy
of it. An image's "doubt" is one minus the predicted probability of its label.

This finds labels that disagree with the other images. It cannot find a class that is wrong
throughout, and it always doubts the only image of a class. Where the backbone cannot tell two
classes apart, correct labels are doubted too.
"""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

FOLDS = 10
INVERSE_PENALTY = 10.0  # scikit-learn's C, for points of length 1


class Predictions(NamedTuple):
    suggested: np.ndarray  # (N,) the likeliest class; -1 if there was nothing to train on
    doubt: np.ndarray  # (N,) 1 minus the probability of the image's label; 0 without a label


def doubt_labels(points: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Predictions:
    """Return each image's likeliest class and its doubt, after two rounds of cross-validation.

    `labels` is -1 for an unlabelled image. Copies of one image share a number in `groups`.
    """
    folds = assign_folds(labels, groups)
    # Train on one image for each group and label, so that copies carry no extra weight.
    trainable = np.zeros(len(labels), bool)
    trainable[np.unique(np.column_stack([groups, labels]), axis=0, return_index=True)[1]] = True
    trainable &= labels >= 0
    first = cross_validate(points, labels, folds, trainable)
    # Wrong labels also mislead the classifier, so the second round trains without the images that
    # the first misclassified. The less doubted half of each class is always kept, or a hard class
    # could lose all of its images.
    trusted = first.suggested == labels
    for label in np.unique(labels[trainable]):
        members = trainable & (labels == label)
        trusted[members] |= first.doubt[members] <= np.median(first.doubt[members])
    return cross_validate(points, labels, folds, trainable & trusted)


def assign_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Assign a fold to each image, spreading each class evenly over the folds.

    Copies share a fold. Otherwise a mislabelled image would be confirmed by its own copy.
    """
    _, first_members, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = np.argsort(labels[first_members], kind="stable")
    return np.argsort(order)[group_of] % FOLDS


def cross_validate(
    points: np.ndarray, labels: np.ndarray, folds: np.ndarray, trainable: np.ndarray
) -> Predictions:
    """Predict each fold with a classifier trained on the `trainable` images of the others."""
    suggested, doubt = np.full(len(labels), -1), np.zeros(len(labels))
    for fold in np.unique(folds):
        held_out, training = folds == fold, trainable & (folds != fold)
        classes = np.unique(labels[training])
        if len(classes) == 0:
            continue
        probabilities = np.ones((held_out.sum(), 1))
        if len(classes) > 1:
            classifier = fit(points[training], labels[training])
            probabilities = classifier.predict_proba(points[held_out])
        suggested[held_out] = classes[probabilities.argmax(axis=1)]
        doubt[held_out] = 1 - probabilities.sum(axis=1, where=classes == labels[held_out, None])
    return Predictions(suggested, np.where(labels >= 0, doubt, 0))


def fit(points: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    """Fit with balanced class weights, so that images of rare classes are not doubted more."""
    classifier = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a rough fit is enough to rank
        warnings.filterwarnings("ignore", "The number of unique classes")  # for tiny classes
        return classifier.fit(points, labels)

"""Doubt each label by a linear classifier that has seen neither the image nor a copy of it."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

FOLDS = 10
INVERSE_PENALTY = 10.0  # scikit-learn's C, for points of length 1


class Opinions(NamedTuple):
    suggested: np.ndarray  # (N,) the likeliest class; -1 if there was none to learn
    doubt: np.ndarray  # (N,) 1 minus the probability of the image's label; 0 without a label


def doubt_labels(points: np.ndarray, labels: np.ndarray, groups: np.ndarray) -> Opinions:
    """`labels` is -1 where there is none. Copies of one image share a number in `groups`."""
    folds = deal_folds(labels, groups)
    teachers = np.zeros(len(labels), bool)  # one of each group and label: copies get no extra votes
    teachers[np.unique(np.column_stack([groups, labels]), axis=0, return_index=True)[1]] = True
    teachers &= labels >= 0
    first = cross_validate(points, labels, folds, teachers)
    # Wrong labels also mislead the classifier, so the second round learns without the suspects.
    # Half of each class always stays, or a hard class would lose the images that define it.
    trusted = first.suggested == labels
    for label in np.unique(labels[teachers]):
        members = teachers & (labels == label)
        trusted[members] |= first.doubt[members] <= np.median(first.doubt[members])
    return cross_validate(points, labels, folds, teachers & trusted)


def deal_folds(labels: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Deal each class round the folds. Copies stay together, or each would vouch for the other."""
    _, first_members, group_of = np.unique(groups, return_index=True, return_inverse=True)
    order = np.argsort(labels[first_members], kind="stable")
    return np.argsort(order)[group_of] % FOLDS


def cross_validate(
    points: np.ndarray, labels: np.ndarray, folds: np.ndarray, teachers: np.ndarray
) -> Opinions:
    """Judge each fold by the `teachers` among the images of the other folds."""
    suggested, doubt = np.full(len(labels), -1), np.zeros(len(labels))
    for fold in np.unique(folds):
        judged, teaching = folds == fold, teachers & (folds != fold)
        classes = np.unique(labels[teaching])
        if len(classes) == 0:
            continue
        probabilities = np.ones((judged.sum(), 1))
        if len(classes) > 1:
            classifier = fit(points[teaching], labels[teaching])
            probabilities = classifier.predict_proba(points[judged])
        suggested[judged] = classes[probabilities.argmax(axis=1)]
        doubt[judged] = 1 - probabilities.sum(axis=1, where=classes == labels[judged, None])
    return Opinions(suggested, np.where(labels >= 0, doubt, 0))


def fit(points: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    """Every class weighs the same, so that an image is not doubted for its class being rare."""
    classifier = LogisticRegression(C=INVERSE_PENALTY, class_weight="balanced")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # a ranking needs no last digit
        warnings.filterwarnings("ignore", "The number of unique classes")  # as tiny classes give
        return classifier.fit(points, labels)

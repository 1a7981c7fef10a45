"""`compare`'s last paragraphs: which run is best, and whether it leads by more than noise.

The best run is tested against each other run on the images that they share (paired.py). The score
is top-1, or balanced accuracy if the classes are uneven. A verdict is about two trained models; to
compare two recipes, train each with several seeds.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from vision_recipes.text import printable

from .confusion import Confusion
from .paired import balanced_test, mcnemar
from .same_images import Scored, same_name_and_label, shared_images

SIGNIFICANCE = 0.05


@dataclass
class Contest:
    """Runs that are tested against each other, and the images that all of them scored."""

    runs: list[Scored]
    names: set[str]


def verdicts(image_sets: Sequence[list[Scored]]) -> Iterator[Iterator[str]]:
    """The paragraphs to print, each as its lines."""
    found = contests(image_sets)
    yield from (verdict(contest) for contest in found if len(contest.runs) > 1)
    yield untested(image_sets, found)


def contests(image_sets: Sequence[list[Scored]]) -> list[Contest]:
    """Merge image sets that share over half of their images, as after fixing a few labels."""
    found: list[Contest] = []
    for image_set in image_sets:
        runs = [each for each in image_set if each.answers]
        if not runs:
            continue
        for contest in found:
            shared = (shared_images(runs[0], other) for other in contest.runs)
            names = contest.names.intersection(*shared)
            if is_most(names, [*contest.runs, *runs]):
                contest.runs, contest.names = contest.runs + runs, names
                break
        else:
            found.append(Contest(runs, {*runs[0].answers}))
    return found


def is_most(names: set[str], runs: Sequence[Scored]) -> bool:
    return all(len(names) > len(each.answers) / 2 for each in runs)


def verdict(contest: Contest) -> Iterator[str]:
    """Test the best run against each of the others."""
    names = sorted(contest.names)
    tallies = {each: Confusion(each.answers[name] for name in names) for each in contest.runs}
    is_uneven = tallies[contest.runs[0]].is_uneven
    measure = Confusion.balanced_accuracy if is_uneven else Confusion.accuracy
    scores = {each: 100 * measure(tally) for each, tally in tallies.items()}
    best, *others = sorted(contest.runs, key=lambda each: -scores[each])
    sizes = tallies[best].images

    images = f"the same {len(names):,} images"
    if any(len(each.answers) > len(names) for each in contest.runs):
        yield "Images that were relabelled, added, removed or rewritten between runs are left out."
        images = f"the {len(names):,} images that the runs share"
    # The best run was picked after seeing the scores, so any pair could have been tested. The
    # Bonferroni correction therefore divides the significance level by the number of pairs.
    level = SIGNIFICANCE / math.comb(len(contest.runs), 2)
    if is_uneven:
        fewest, most = min(sizes.values()), max(sizes.values())
        yield f"The classes are uneven, with {fewest:,} to {most:,} images, so top-1 can mislead."
        yield f"Balanced accuracy on {images}, by a paired score test at p < {level:.2g}:"
    else:
        yield f"Top-1 on {images}, by McNemar's exact test at p < {level:.2g}:"

    for other in others:
        wins, losses = won_by_class(best, other, names), won_by_class(other, best, names)
        if is_uneven:
            counts = np.array([[tally[name] for name in sizes] for tally in (wins, losses, sizes)])
            p_value = balanced_test(*counts)
        else:
            p_value = mcnemar(wins.total(), losses.total())
        yield (
            f"  {title(best)} against {title(other)}: {scores[best] - scores[other]:+.2f} points, "
            f"{'more than noise' if p_value < level else 'within noise'} "
            f"(p = {p_value:.2g}; {wins.total():,} images won, {losses.total():,} lost)"
        )


def won_by_class(winner: Scored, loser: Scored, names: Sequence[str]) -> Counter[str]:
    """How many images of each class only `winner` got right."""
    pairs = ((winner.answers[name], loser.answers[name]) for name in names)
    return Counter(
        ours.label for ours, theirs in pairs if ours.prediction == ours.label != theirs.prediction
    )


def title(scored: Scored) -> str:
    return printable(scored.run.folder) + (" (unfinished)" if scored.run.unfinished else "")


def why_no_answers(scored: Scored) -> str:
    if scored.run.is_custom_task:
        return "the test needs top-1 accuracy, which counts each answer as right or wrong"
    return "the test needs the complete predictions.csv that a run writes when it ends"


def untested(image_sets: Sequence[list[Scored]], found: Sequence[Contest]) -> Iterator[str]:
    """Why runs that look as if they could be tested were not."""
    for runs in image_sets:
        if len(runs) > 1 and (lacking := [each for each in runs if not each.answers]):
            for reason in dict.fromkeys(map(why_no_answers, lacking)):
                folders = [each.run.folder for each in lacking if why_no_answers(each) == reason]
                yield f"No paired test for {', '.join(map(printable, folders))}: {reason}."
    for pair in combinations([contest.runs[0] for contest in found], 2):
        has_files = all(each.has_files for each in pair)
        if (
            has_files
            and is_most(same_name_and_label(*pair), pair)
            and not is_most(shared_images(*pair), pair)
        ):
            yield (
                f"No paired test of {title(pair[0])} against {title(pair[1])}: their images share "
                "names, but the files differed, or can no longer be checked."
            )

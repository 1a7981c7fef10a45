"""The steps: read SRC, store each image, divide them, sort them into class folders, and report."""

from __future__ import annotations

import shutil
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from tqdm import tqdm

from .destination import building
from .flags import Options
from .images import store_all
from .layouts import open_source, root_of
from .names import FolderNames, class_folders, split_suffix
from .samples import Findings, Source, Stored, some
from .splits import divide
from .summary import (
    list_problems,
    print_counts,
    print_problems,
    print_total,
    save_long_lists,
    warn_of_similar_labels,
)


def prepare(options: Options) -> None:
    destination = options.destination
    try:
        _prepare(options)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        raise SystemExit(130) from None
    except MemoryError as error:
        raise OSError(f"{str(error) or 'out of memory'}; {destination} was not written") from error
    except OSError as error:
        if error.errno and not (error.filename and options.source in Path(error.filename).parents):
            raise OSError(f"could not write {destination}: {error.strerror}") from error
        raise


def _prepare(options: Options) -> None:
    findings = Findings()
    with building(options.destination, root_of(options.source)) as folder:
        numbered = folder / "numbered"
        numbered.mkdir()
        images = _store(open_source(options, findings), numbered, options.size)
        findings.unreadable += [f"{each.origin}: {each.problem}" for each in images if each.problem]
        _require_two_classes(images, findings)
        train, val = divide(images, options.val_fraction)
        names = class_folders(image.label for image in train)
        _sort_into(folder / "train", train, names, numbered)
        _sort_into(folder / "val", val, names, numbered)
        shutil.rmtree(numbered)  # with any images that were left out
        problems = list_problems(train, val, findings)
        save_long_lists(problems, folder)
    print_counts(train, val, names)
    warn_of_similar_labels(names)
    print_problems(problems, findings.unlabelled, options.destination)
    print_total(train, val, options.destination)


def _store(source: Source, folder: Path, size: int | None) -> list[Stored]:
    with closing(store_all(source.samples, folder, size)) as stored:
        return list(tqdm(stored, total=source.total, unit=" images", delay=1, mininterval=1))


def _require_two_classes(images: Sequence[Stored], findings: Findings) -> None:
    labels = {image.label for image in images if not image.problem}
    if len(labels) > 1:
        return
    left_out = {
        "are unreadable": findings.unreadable,
        "are missing": findings.missing,
        "have no label": findings.unlabelled,
    }
    cause = max(left_out, key=lambda cause: len(left_out[cause]))
    message = f"SRC needs readable images of two classes or more, and has those of {some(labels)}"
    if left_out[cause]:
        message += (
            f".\n{len(left_out[cause]):,} images {cause}, such as {some(left_out[cause][:1])}"
        )
    raise ValueError(message)


def _sort_into(
    split: Path, images: Sequence[Stored], names: Mapping[str, str], numbered: Path
) -> None:
    by_label = defaultdict(list)
    for image in images:
        by_label[image.label].append(image)
    for label, members in by_label.items():
        folder, files = split / names[label], FolderNames()
        folder.mkdir(parents=True)
        for image in members:
            name = files.claim(split_suffix(image.base_name)[0], image.suffix)
            (numbered / str(image.number)).rename(folder / name)

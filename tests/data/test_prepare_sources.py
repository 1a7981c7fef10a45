"""Ambiguous sources. `prepare` must read each correctly, or suggest flags with which it does."""

import json
import shlex
import shutil
import zipfile
from functools import partial
from pathlib import Path
from urllib.parse import quote

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from vision_recipes.cli import main

from support import refusal
from support.label_sources import CASES, REFUSE, Source, faults, flat, last_eight, last_six, pet
from support.sources import manifest

# The flags that each ambiguous case needs, in order. The other cases must be read without flags.
ANSWERS = {
    "folders_and_a_licence_table": ["--layout folders"],
    "missing_file_with_a_mask_of_its_name": ["--skip-missing"],
    "public_and_private_test": ["--split-value PrivateTest=test", "--split-value PublicTest=val"],
    "placeholder_test_labels": ["--split-value test=skip"],
    "unknown_split_in_parquet": ["--split-value test_ood=test"],
    "several_images_of_one_subject": ["--group-column lesion_id"],
    "bus_car_and_train": ["--split-value train=none"],
    "missing_labels": [
        "--label-value NA= --label-value nan= --label-value '#N/A=' --label-value NULL="
    ],
}
# Where only the user can know the value, the refusal shows the flag in this way.
IN_THE_WORDS = {
    "--split-value PublicTest=val": "--split-value PublicTest=",
    "--label-value 0=cat --label-value 1=dog": "--label-value OLD=NEW",
    "--ignore '*2.txt'": "--ignore",
    "--layout folders --ignore unlabeled": "--layout folders",
}
CAUSES = {
    "empty_label_column": "'label' of labels.csv is empty",
    "images_and_annotations": "annotations/trainval.txt",
    "several_labels_in_a_cell": "several labels",
    "lists_of_labels_in_parquet": "several labels",
}
NEIGHBOURS = {}
VAL, TEST = last_six("val"), last_six("test")
TWENTY = range(20)
POOL = "--split-value val=train --split-value test=train"


def follow(source, flags, answers, capsys):
    """Check that each refusal suggests the next of `answers`, and that the result is correct."""
    command = ["prepare", "src", "out", *flags]
    for answer in answers:
        message = refusal(capsys, main, command)
        assert IN_THE_WORDS.get(answer, answer) in message
        command += shlex.split(answer)
    main(command)
    assert faults(source, Path("out")) is None
    written = {path.relative_to("out").as_posix() for path in Path("out").glob("*/*/*")}
    assert written == {row["destination"].lstrip("'") for row in manifest().values()} - {""}


@pytest.mark.parametrize("name", CASES)
def test_a_published_kind_of_source(name, capsys):
    build, outcome, flags = CASES[name]
    build(source := Source(Path("src")))
    if outcome == REFUSE:
        assert CAUSES[name] in refusal(capsys, main, ["prepare", "src", "out"])
    else:
        follow(source, flags, ANSWERS.get(name, []), capsys)


def needs(*answers):
    def register(build):
        NEIGHBOURS[build.__name__] = (build, answers)

    return register


def folders(s, path=lambda i: f"{pet(i)}/i{i}.png", split=lambda i: None, label=pet):
    for i in TWENTY:
        s.image(path(i), label(i), split(i))


def sites(s, split=lambda i: None):
    """Folders that are not the classes, though nothing in their names says so."""
    folders(s, lambda i: f"{('north', 'south')[i // 10]}/i{i}.png", split)


def shard(s, name, numbers, split=None, **sidecars):
    members = []
    for i in numbers:
        members.append((f"{i}.png", s.pixels(pet(i), split)))
        members += [(f"{i}.{suffix}", make(i)) for suffix, make in sidecars.items()]
    s.tar(name, members)


# What the labels are


@needs()
def a_json_object_of_labels(s):
    sites(s)
    s.write("labels.json", json.dumps({f"i{i}.png": pet(i) for i in TWENTY}, indent=1))


@needs()
def a_json_list_of_records(s):
    sites(s)
    records = [{"image": f"i{i}.png", "meta": {"category": pet(i), "by": "me"}} for i in TWENTY]
    s.write("data.json", json.dumps({"annotations": records}))


@needs()
def a_parquet_table_without_images(s):
    sites(s)
    columns = {"id": [f"i{i}" for i in TWENTY], "label": list(map(pet, TWENTY))}
    pq.write_table(pa.table(columns), s.root / "meta.parquet")


@needs("--label-column species")
def a_column_that_differs_from_the_folders(s):
    sites(s)
    s.table("meta.csv", "file,species", (f"i{i}.png,{pet(i)}" for i in TWENTY))


@needs("--label-column species")
def one_column_repeats_the_folders_and_one_is_the_label(s):
    sites(s)
    rows = (f"i{i}.png,{('north', 'south')[i // 10]},{pet(i)}" for i in TWENTY)
    s.table("meta.csv", "file,site,species", rows)


@needs()
def captions_beside_class_folders(s):
    folders(s)
    for i in TWENTY:
        s.write(f"{pet(i)}/i{i}.txt", f"a photograph of pet number {i}")


@needs("--layout folders")
def widths_that_could_be_classes(s):
    folders(s)
    s.table("sizes.csv", "file,width,height", (f"i{i}.png,{i % 3},{i % 4}" for i in TWENTY))


@needs()
def an_unpacked_shard(s):
    sites(s)
    for path in list(s.root.glob("*/*")):
        path.with_suffix(".cls").write_text(pet(int(path.stem[1:])))


@needs("--label-column kind")
def captions_that_repeat(s):
    caption, record = (lambda i: f"a photo of a {i % 3}"), (lambda i: f'{{"kind": "{pet(i)}"}}')
    shard(s, "a.tar", TWENTY, txt=caption, json=record)


@needs("--ignore labels.mat")
def labels_in_a_format_that_is_not_read(s):
    folders(s)
    s.write("labels.mat", b"MATLAB")


@needs("--ignore labels.csv")
def a_table_whose_names_match_nothing(s):
    folders(s)
    s.table("labels.csv", "key,label", (f"k{i},{pet(i)}" for i in TWENTY))


@needs("--ignore coco.json")
def annotations_that_refer_to_images_by_number(s):
    folders(s)
    images = [{"id": i, "file_name": f"i{i}.png"} for i in TWENTY]
    notes = [{"image_id": i, "category_id": i % 2} for i in TWENTY]
    s.write("coco.json", json.dumps({"images": images, "annotations": notes}))


@needs("--layout folders")
def classes_with_the_names_of_storage(s):
    folders(s, lambda i: f"part{i % 2}/i{i}.png", label=lambda i: f"part{i % 2}")


@needs("--class-level 2")
def classes_within_batches(s):
    folders(s, lambda i: f"{('monday', 'friday')[i // 10]}/{pet(i)}/i{i}.png")


@needs("--class-level 1")
def views_within_classes(s):
    folders(s, lambda i: f"{pet(i)}/{('front', 'side')[i // 10]}/i{i}.png")


@needs("--class-level 2")
def a_logo_beside_the_data_set(s):
    folders(s, lambda i: f"pets/{pet(i)}/i{i}.png")
    s.image("docs/logo.png")


@needs("--layout folders")
def a_table_that_lists_only_some(s):
    folders(s)
    s.table("checked.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in range(6)))


@needs("--layout csv")
def a_table_that_selects_some(s):
    folders(s)
    s.table("checked.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in TWENTY))
    s.image("cat/blurred.png")


@needs()
def tables_with_different_headings(s):
    folders(s, lambda i: f"images/i{i}.png", VAL)
    s.table("train.csv", "file,breed", (f"i{i}.png,{pet(i)}" for i in range(14)))
    s.table("val.csv", "file,kind", (f"i{i}.png,{pet(i)}" for i in range(14, 20)))


@needs("--ignore old.csv")
def two_versions_of_a_table(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}")
    s.table("old.csv", "file,label", (f"i{i}.png,{pet(i // 2)}" for i in TWENTY))


@needs("--layout parquet")
def parquet_beside_class_folders(s):
    s.parquet("all.parquet", [s.pixels(pet(i)) for i in TWENTY], label=list(map(pet, TWENTY)))
    for i in range(6):
        s.image(f"{pet(i)}/i{i}.png")


@needs("--layout csv")
def a_table_beside_shards(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}")
    s.tar("a.tar", [("x.png", s.pixels()), ("x.cls", "cat")])


@needs("--layout folders --ignore unlabeled")
def a_column_beside_class_folders_and_a_heap(s):
    folders(s)
    s.image("unlabeled/x.png")
    s.table("quality.csv", "file,quality", (f"i{i}.png,{i % 3}" for i in TWENTY))


@needs("--label-column 2")
def numbered_folders_to_train_and_a_list_to_validate(s):
    folders(
        s, lambda i: f"train/{i % 2}/i{i}.png" if i < 14 else f"val/i{i}.png", VAL, lambda i: i % 2
    )
    s.table("val.txt", "", (f"i{i}.png {i % 2}" for i in range(14, 20)))


@needs("--ignore cat/i0.json")
def a_damaged_sidecar(s):
    folders(s)
    s.write("cat/i0.json", "{")
    s.write("cat/i2.json", "{}")
    s.write("cat/i4.json", "{}")


@needs("--layout folders")
def most_images_outside_the_class_folders(s):
    folders(s)
    for i in range(21):
        s.image(f"{i}.png")


@needs("--labels src/submission_labels.csv")
def labels_that_are_called_a_submission(s):
    sites(s)
    s.table("submission_labels.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in TWENTY))


@needs("--ignore submission.csv")
def a_submission_of_predictions(s):
    folders(s, lambda i: f"train/{pet(i)}/i{i}.png")
    for i in range(6):
        s.image(f"test/t{i}.png")
    s.table("submission.csv", "file,label", (f"t{i}.png,{pet(i)}" for i in range(6)))
    s.table("sampleSubmission.csv", "file,cat,dog", (f"t{i}.png,0.5,0.5" for i in range(6)))


def beside_class_folders(name, answer, header, row):
    def build(s):
        folders(s)
        s.table(name, header, map(row, TWENTY))

    NEIGHBOURS[f"{name}_beside_class_folders"] = (build, [answer])


for name, header, row in [
    ("nearly_all_differ.csv", "file,taxon", lambda i: f"i{i}.png,t{min(i, 18)}"),
    ("all_alike.csv", "file,taxon", lambda i: f"i{i}.png,eel"),
    ("heights.csv", "file,height", lambda i: f"i{i}.png,{('tall', 'short')[i // 10]}"),
    ("a_boxes.txt", "", lambda i: f"i{i}.png t{i % 3}"),
    ("keys.csv", "file,key", lambda i: f"i{i}.png,{'CDE'[i % 3]}"),
    ("with_a_split.csv", "file,split,taxon", lambda i: f"i{i}.png,train,t{i}"),
    ("problems.txt", "", lambda i: f"i{i}.png t{i % 3}"),
    (".hidden.csv", "file,taxon", lambda i: f"i{i}.png,t{i % 3}"),
]:
    beside_class_folders(name, "--layout folders", header, row)

for name, header, row in [
    ("chosen.txt", "", lambda i: f"i{i // 2}.png"),
    ("labels.csv", "file,label", lambda i: ""),
    ("labels.txt", "", lambda i: ""),
    ("meta.out", "", lambda i: f"i{i},t{i % 3}"),
    ("notes.md", "| file | taxon |", lambda i: f"| i{i}.png | t{i} |"),
    ("cut_short.json", "{", lambda i: f'"i{i}.png": "t{i}",'),
]:
    beside_class_folders(name, f"--ignore {name}", header, row)


@needs("--layout folders")
def numbers_of_more_images_than_there_are(s):
    folders(s, lambda i: f"{pet(i)}/{i}.png")
    s.table("all.csv", "nummer,art", (f"{i},t{i}" for i in range(100)))


@needs()
def the_problems_of_an_early_release(s):
    folders(s)
    lines = (f"  cat/i{i}.png (train, cat) = dog/i{i + 1}.png (val, dog)" for i in range(0, 20, 2))
    s.table("problems.txt", "identical files under two labels, kept: 10", lines)


@needs()
def other_files_beside_class_folders(s):
    folders(s)
    s.write("README.txt", 'Pets, such as "cat/i0.png" and others\n')
    s.write("README.md", "splits:\n- name: train\n- name: test\n")
    s.write("classes.txt", "cat\ndog\n")
    s.table("all.txt", "", (f"i{i}.png" for i in TWENTY))
    s.write("show.py", "show('i0.png', 'i1.png', 'i2.png')")
    s.write("weights.bin", b"\0 i0.png i1.png i2.png")


@needs("--label-column diagnosis")
def a_second_table_beside_a_declared_label_column(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{i % 3}")
    s.table("review.csv", "file,diagnosis", (f"i{i}.png,{pet(i)}" for i in TWENTY))


def side_files(s):
    for name in ("boxes/i0.xml", "meta.mat", "features.npy", "labels/i0.txt"):
        s.write(name, b"\0")


@needs()
def unreadable_files_and_captions_beside_clear_labels(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}")
    s.table("captions.csv", "file,caption", (f"i{i}.png,pet {i}" for i in TWENTY))
    side_files(s)


@pytest.mark.parametrize("flags", ["--layout folders", "--label-column kind"])
def test_a_flag_that_names_the_labels_settles_unreadable_files(flags, capsys):
    folders(source := Source(Path("src")))
    source.table("a.csv", "file,kind", (f"i{i}.png,{pet(i)}" for i in TWENTY))
    source.table("meta.out", "", (f"i{i},t{i}" for i in TWENTY))
    side_files(source)
    follow(source, flags.split(), [], capsys)


@needs("--ignore setid.mat")
def an_unreadable_split_beside_clear_labels(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}")
    s.write("setid.mat", b"MATLAB")


@needs()
def a_zip_beside_its_own_content(s):
    folders(s)
    shutil.move(shutil.make_archive("download", "zip", s.root), s.root)


@needs("--label-column breed", "--label-column breed,kind")
def a_second_table_whose_numbers_may_be_classes(s):
    folders(s, "images/i{}.png".format, label=lambda i: i % 2)
    s.table("a.csv", "file,breed", (f"i{i}.png,{i % 2}" for i in range(14)))
    s.table("b.csv", "file,kind", (f"i{i}.png,{i % 2}" for i in range(14, 20)))


@needs("--ignore '*.xml' --ignore labels/i0.txt")
def many_files_that_are_not_read(s):
    flat(s, "", lambda i: f"i{i}.png {pet(i)}", name="all.txt")
    for i in TWENTY:
        s.write(f"boxes/i{i}.xml", "<box/>")
    s.write("labels/i0.txt", "0 1 1 2 2")


@needs("--class-level 2")
def classes_within_kingdoms(s):
    def label(i):
        return ("216", "300", "597")[i % 3]

    folders(s, lambda i: f"{'Plants' if i % 3 == 2 else 'Birds'}/{label(i)}/i{i}.png", label=label)


@needs("--class-level 3")
def classes_two_levels_down(s):
    folders(s, lambda i: f"{('purrs', 'barks')[i % 2]}/images/{pet(i)}/i{i}.png")


@needs()
def one_inner_name(s):
    folders(s, lambda i: f"{pet(i)}/{('images', 'Images')[i % 2]}/i{i}.png")


# Which image a row names


def label_studio(s, name, cell, suffix="csv"):
    rows = [{"id": i, "image": cell(i), "label": pet(i)} for i in TWENTY]
    folders(s, name)
    if suffix == "json":
        s.write("export.json", json.dumps(rows))
    else:
        s.table("export.csv", "id,image,label", (",".join(map(str, x.values())) for x in rows))


def screen(i):
    return f"my photos {i // 10}/écran {i % 10}.png"


@needs()
def label_studios_local_files(s):
    label_studio(s, screen, lambda i: f"/data/local-files/?d={quote(screen(i))}")


@needs()
def label_studios_json_min(s):
    label_studio(s, screen, lambda i: f"/data/local-files/?d={quote(screen(i), safe='')}", "json")


@needs()
def label_studios_uploads(s):
    label_studio(s, "é ({}).png".format, lambda i: f"/data/upload/1/{i:08x}-%C3%A9_{i}.png")


@needs()
def signed_urls(s):
    label_studio(s, screen, lambda i: f"https://example.com/{quote(screen(i))}?key=a/b%3D")


@needs()
def names_that_only_look_like_urls(s):
    label_studio(s, "images/50%25 {}.png".format, "50%25 {}.png".format)


@pytest.mark.parametrize("key", ["image", "img"])
def test_label_studios_full_json_is_named(key, capsys):
    folders(source := Source(Path("src")), "images/i{}.png".format)
    results = [{"result": [{"value": {"choices": ["cat"]}}]}]
    tasks = [{"id": i, "annotations": results, "data": {key: f"i{i}.png"}} for i in TWENTY]
    source.write("export.json", json.dumps(tasks))
    assert "JSON-MIN" in refusal(capsys, main, ["prepare", "src", "out"])


@needs("--ignore masks")
def masks_with_the_names_of_the_images(s):
    flat(s, "id,label", lambda i: f"i{i},{pet(i)}")
    for i in TWENTY:
        s.image(f"masks/i{i}.png")


@needs("--skip-missing")
def a_missing_image_whose_mask_is_there(s):
    flat(s, "path,label", lambda i: f"/old/images/i{i}.png,{pet(i)}")
    (s.root / "images/i3.png").unlink()
    del s.truth[4]
    s.image("masks/i3.png")


@needs("--file-column image")
def a_column_of_images_and_one_of_masks(s):
    flat(s, "mask,image,label", lambda i: f"masks/i{i}.png,images/i{i}.png,{pet(i)}")
    for i in TWENTY:
        s.image(f"masks/i{i}.png")


@needs()
def row_numbers_beside_names(s):
    flat(s, ",name,label", lambda i: f"{19 - i},{i}.png,{pet(i)}", file="images/{}.png")


@needs("--file-column id")
def numbers_beside_the_names_of_the_originals(s):
    flat(s, "id,original,label", lambda i: f"{i},DSC{i}.jpg,{pet(i)}", file="images/{}.png")


@needs()
def class_folders_that_reuse_names(s):
    folders(s, lambda i: f"{pet(i)}/{i // 2}.png")
    s.table("labels.csv", "file,label", (f"{i // 2}.png,{pet(i)}" for i in TWENTY))


@needs()
def a_table_in_each_folder(s):
    for part in (0, 1):
        for i in range(10):
            s.image(f"part{part}/{i}.png", pet(i + part))
        rows = (f"{i}.png,{pet(i + part)}" for i in range(10))
        s.table(f"part{part}/metadata.csv", "file_name,label", rows)


@needs()
def a_list_with_spaces_in_names_and_labels(s):
    names = ("tabby cat", "dog")
    folders(s, lambda i: f"my images/a pet {i}.png", label=lambda i: names[i % 2])
    s.table("list.txt", "", (f"my images/a pet {i}.png {names[i % 2]}" for i in TWENTY))


@needs()
def a_list_with_the_label_first(s):
    sites(s)
    s.table("labels.txt", "", (f"{pet(i)} {('north', 'south')[i // 10]}/i{i}.png" for i in TWENTY))


@needs()
def a_list_with_comments(s):
    flat(s, "# made by me\n# file label", lambda i: f"i{i}.png {pet(i)}", name="labels.txt")


@needs()
def spaces_between_columns_under_a_header(s):
    flat(s, "id   age label", lambda i: f"i{i}   {i % 3}   {pet(i)}")


@needs()
def a_list_of_classes_beside_numbered_images(s):
    flat(s, "id,label", lambda i: f"{i},{i % 2}", label=lambda i: i % 2, file="images/{}.png")
    s.write("label_map.json", '{"0": "cat", "1": "dog"}')
    s.write("classes.txt", "0 cat\n1 dog\n")


@needs("--ignore '*.png'")
def masks_beside_the_images(s):
    flat(s, "id,label", lambda i: f"i{i},{pet(i)}", file="images/i{}.jpg")
    for i in TWENTY:
        s.image(f"images/i{i}.png")


@needs("--ignore images.csv")
def numbers_that_another_table_gives_to_other_images(s):
    flat(s, "image_id,label", lambda i: f"{i},{pet(i)}", file="images/{}.png")
    s.table("images.csv", "id,file", (f"{19 - i},{i}.png" for i in TWENTY))


@needs("--skip-missing")
def labels_in_merged_cells(s):
    def label(i):
        return pet(i // 2) if i < 8 else None

    flat(s, "file,label", lambda i: f"i{i}.png,{label(i) or ''}", label=label)


@needs("--layout folders")
def a_file_whose_name_only_mentions_classes(s):
    folders(s)
    s.table("class_weights.csv", "file,weight", (f"i{i}.png,{i % 3}" for i in TWENTY))


@needs("--ignore labels.yaml --ignore trainLabels.csv.gz")
def labels_in_other_formats(s):
    folders(s)
    s.write("labels.yaml", "i0.png: dog")
    s.write("trainLabels.csv.gz", b"")
    s.write("make_labels.py", "")


@needs("--ignore patients.csv")
def a_split_of_patients(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}")
    s.table("patients.csv", "patient,use", (f"p{i},{TEST(i)}" for i in TWENTY))


@needs("--ignore val.tar")
def a_packed_split_that_reuses_names(s):
    folders(s, lambda i: f"train/{pet(i)}/i{i}.png")
    s.tar("val.tar", [("cat/i0.png", s.pixels() + b"longer")])


@needs("--file-column png")
def a_shard_with_two_images_a_sample(s):
    shard(s, "a.tar", TWENTY, cls=pet, **{"seg.bmp": lambda i: s.pixels()})


# Splits


@needs()
def lists_of_each_split_beside_class_folders(s):
    folders(s, lambda i: f"images/{pet(i)}/i{i}.png", last_eight)
    for split in ("train", "val", "test"):
        rows = (f"{pet(i)}/i{i}" for i in TWENTY if last_eight(i) == split)
        s.table(f"meta/{split}.txt", "", rows)
    s.table("meta/trainval.txt", "", (f"{pet(i)}/i{i}" for i in range(16)))


@needs()
def a_json_object_of_splits(s):
    folders(s, split=VAL)
    lists = {split: [f"i{i}.png" for i in TWENTY if VAL(i) == split] for split in ("train", "val")}
    s.write("splits.json", json.dumps(lists))


@needs()
def a_sheet_for_each_split(s):
    sites(s, VAL)
    book = openpyxl.Workbook()
    for split in ("train", "val"):
        page = book.create_sheet(split.title())
        for row in [("file", "label"), *((f"i{i}", pet(i)) for i in TWENTY if VAL(i) == split)]:
            page.append(row)
    book.save(s.root / "data.xlsx")


@needs()
def splits_within_classes(s):
    folders(s, lambda i: f"{pet(i)}/{last_eight(i)}/i{i}.png", last_eight)


@needs()
def a_test_folder_beside_class_folders(s):
    folders(s, lambda i: f"{'test/' * (i >= 14)}{pet(i)}/i{i}.png", TEST)


@needs()
def intels_folders(s):
    folders(s, lambda i: f"seg_{TEST(i)}/seg_{TEST(i)}/{pet(i)}/i{i}.png", TEST)
    s.image("seg_pred/seg_pred/x.png")


@needs()
def dev_and_eval(s):
    folders(s, lambda i: f"{last_eight(i).replace('val', 'dev')}/{pet(i)}/i{i}.png", last_eight)


@needs("--split-value extra=train")
def a_fourth_folder(s):
    folders(s, lambda i: f"{VAL(i) if i > 3 else 'extra'}/{pet(i)}/i{i}.png", VAL)


@needs("--split-value holdout=test")
def a_holdout_folder(s):
    folders(s, lambda i: f"{TEST(i).replace('test', 'holdout')}/{pet(i)}/i{i}.png", TEST)


@needs("--split-value holdout=test")
def a_holdout_table(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}", TEST)
    s.table("hold-out.csv", "file", (f"i{i}.png" for i in range(14, 20)))


@needs("--split-value other=train")
def an_extra_shard(s):
    shard(s, "train-0.tar", range(10), "train", cls=pet)
    shard(s, "extra-0.tar", range(10, 14), "train", cls=pet)
    shard(s, "test-0.tar", range(14, 20), "test", cls=pet)


@needs("--split-value other=train")
def rows_without_a_split(s):
    flat(s, "file,label,split", lambda i: f"i{i}.png,{pet(i)},{VAL(i) * (i > 3)}", VAL)


@needs("--split-value 0=train --split-value 1=test")
def splits_by_number(s):
    flat(s, "file,label,partition", lambda i: f"i{i}.png,{pet(i)},{int(i >= 14)}", VAL)


@needs("--split-column none")
def folds(s):
    flat(s, "file,label,kfold", lambda i: f"i{i}.png,{pet(i)},{i % 5}")


@needs()
def a_column_for_each_split(s):
    def row(i):
        return f"i{i}.png,{pet(i)},{i < 12},{12 <= i < 16},{i >= 16}"

    flat(s, "file,label,is_train,is_valid,is_test", row, last_eight)


@needs("--split-column new")
def two_split_columns(s):
    flat(s, "file,label,old,new", lambda i: f"i{i}.png,{pet(i)},{VAL(19 - i)},{VAL(i)}", VAL)


@needs()
def a_split_in_each_samples_json(s):
    members = []
    for i in TWENTY:
        record = json.dumps({"label": pet(i), "subset": TEST(i)})
        members += [(f"{i}.png", s.pixels(pet(i), TEST(i))), (f"{i}.json", record)]
    s.tar("a.tar", members)


@needs()
def partial_splits_of_hugging_face(s):
    for split, numbers in (("train", range(14)), ("test", range(14, 20))):
        images = [s.pixels(pet(i), split) for i in numbers]
        s.parquet(f"default/partial-{split}/0000.parquet", images, label=list(map(pet, numbers)))


@needs()
def a_split_in_the_paths_of_a_parquet_file(s):
    cells = [{"bytes": s.pixels(pet(i), TEST(i)), "path": f"{TEST(i)}/{i}.png"} for i in TWENTY]
    s.root.mkdir()
    pq.write_table(pa.table({"image": cells, "label": [*map(pet, TWENTY)]}), s.root / "a.parquet")


@needs()
def folders_to_train_and_a_list_to_validate(s):
    folders(s, lambda i: f"train/{pet(i)}/i{i}.png" if i < 14 else f"val/images/i{i}.png", VAL)
    s.table("val.txt", "", (f"i{i}.png {pet(i)}" for i in range(14, 20)))


@needs()
def a_table_to_train_and_folders_to_validate(s):
    folders(s, lambda i: f"train/i{i}.png" if i < 14 else f"val/{pet(i)}/i{i}.png", VAL)
    s.table("train.csv", "file,breed", (f"i{i}.png,{pet(i)}" for i in range(14)))


@needs()
def tiny_imagenet(s):
    folders(s, lambda i: f"{VAL(i)}/{pet(i) * (i < 14)}/images/i{i}.png", VAL)
    s.image("test/images/t.png")
    for name in ("cat", "dog"):
        rows = (f"i{i}.png\t{i % 3}\t0\t9\t{i}" for i in range(14) if pet(i) == name)
        s.table(f"train/{name}/{name}_boxes.txt", "", rows)
    s.table("val/val_annotations.txt", "", (f"i{i}.png\t{pet(i)}\t0\t{i}" for i in range(14, 20)))
    s.write("words.txt", "n02121620\tcat, true cat\nn08427629\ttrain\nn01006675\ttest\n")


@needs("--split-value val=skip")
def validation_without_labels(s):
    folders(s, lambda i: f"train/{pet(i)}/i{i}.png")
    s.image("val/x.png")


@needs("--label-value 0=cat --label-value 1=dog")
def validation_with_numbers_for_names(s):
    folders(s, lambda i: f"images/i{i}.png", VAL)
    s.table("train.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in range(14)))
    s.table("val.csv", "file,label", (f"i{i}.png,{i % 2}" for i in range(14, 20)))


@needs()
def test_labels_that_say_unknown(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}", name="train.csv")
    for i in range(5):
        s.image(f"images/t{i}.png")
    s.table("test.csv", "file,label", (f"t{i}.png,-1" for i in range(5)))


@needs("--ignore val.zip")
def a_split_that_is_still_packed(s):
    folders(s, lambda i: f"train/{pet(i)}/i{i}.png")
    with zipfile.ZipFile(s.root / "val.zip", "w") as archive:
        archive.writestr("cat/v.png", s.pixels())


@needs("--ignore train_test_split.txt")
def a_split_by_line_number(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}")
    s.table("train_test_split.txt", "", (f"{i + 1} {int(i < 14)}" for i in TWENTY))


@needs("--split-value final_test=test")
def a_test_folder_with_a_name_of_its_own(s):
    folders(s, lambda i: f"{'images' if i < 14 else 'final_test'}/i{i}.png", TEST)
    s.table("labels.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in TWENTY))


@needs("--split-value 'names with test=test'")
def a_split_in_the_names_of_the_images(s):
    folders(s, lambda i: f"{pet(i)}/{TEST(i)}_{i}.png", TEST)


@needs("--split-value 1=train --split-value 0=test")
def a_column_headed_train(s):
    flat(s, "file,label,train", lambda i: f"i{i}.png,{pet(i)},{int(i < 14)}", VAL)


@needs()
def a_split_under_the_heading_category(s):
    flat(s, "file,species,category", lambda i: f"i{i}.png,{pet(i)},{TEST(i)}", TEST)


@needs("--ignore '*2.txt'")
def lists_for_several_folds(s):
    folders(s, split=VAL)
    for fold, number in ((1, lambda i: i), (2, lambda i: 19 - i)):
        for split in ("train", "val"):
            rows = (f"i{i}.png" for i in TWENTY if VAL(number(i)) == split)
            s.table(f"{split}{fold}.txt", "", rows)


@needs("--split-value test=none")
def a_shard_for_each_class(s):
    for name in ("beaker", "flask", "test_tube"):
        pairs = [((f"{i}.png", s.pixels(name)), (f"{i}.cls", name)) for i in range(5)]
        s.tar(f"{name}.tar", [member for pair in pairs for member in pair])


@needs("--split-value test=none")
def a_class_called_test_with_numbers_for_labels(s):
    folders(s, lambda i: f"{('a', 'b', 'test')[i % 3]}/i{i}.png", label=lambda i: i % 3)
    s.table("labels.csv", "file,label", (f"i{i}.png,{i % 3}" for i in TWENTY))


@needs("--split-value tr=train --split-value te=test")
def splits_in_short(s):
    flat(s, "file,label,mode", lambda i: f"i{i}.png,{pet(i)},{TEST(i)[:2]}", TEST)


@needs()
def a_split_that_only_the_old_paths_show(s):
    flat(s, "path,label", lambda i: f"/old/{VAL(i)}/i{i}.png,{pet(i)}", VAL)


@needs("--split-value val=train")
def only_dev_and_test(s):
    names = {"train": "dev", "test": "test"}
    flat(s, "file,label,split", lambda i: f"i{i}.png,{pet(i)},{names[TEST(i)]}", TEST)


@needs()
def a_data_set_that_is_called_test(s):
    folders(s, lambda i: f"test_data/{TEST(i)}/i{i}.png", TEST)
    s.table("test_data/labels.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in TWENTY))


@needs()
def a_shard_that_is_named_after_both_its_splits(s):
    pairs = [
        ((f"{VAL(i)}/{i}.png", s.pixels(pet(i), VAL(i))), (f"{VAL(i)}/{i}.cls", pet(i)))
        for i in TWENTY
    ]
    s.tar("train_val.tar", [member for pair in pairs for member in pair])


# Copies, links and subjects


@needs()
def copies_across_a_given_split(s):
    folders(s, lambda i: f"{last_eight(i)}/{pet(i)}/i{i}.png", last_eight)
    shutil.copy(s.root / "val/cat/i12.png", s.root / "train/cat/x.png")
    shutil.copy(s.root / "test/cat/i16.png", s.root / "train/dog/y.png")
    shutil.copy(s.root / "val/dog/i13.png", s.root / "test/dog/z.png")


@needs()
def a_link_that_leads_back_up(s):
    folders(s)
    (s.root / "cat/up").symlink_to("..")


@needs("--ignore val/cat/more")
def a_link_across_the_splits(s):
    folders(s, lambda i: f"{VAL(i)}/{pet(i)}/i{i}.png", VAL)
    (s.root / "val/cat/more").symlink_to("../../train/cat")


def pairs(s):
    s.together = [{i, i + 1} for i in range(1, 20, 2)]
    return lambda i: pet(i // 2)


@needs("--group-column PatientID")
def patients(s):
    label = pairs(s)
    flat(s, "file,PatientID,label", lambda i: f"i{i}.png,{i // 2},{label(i)}", label=label)


@needs("--group-column none")
def ids_that_need_not_stay_together(s):
    flat(s, "file,label,camera_id", lambda i: f"i{i}.png,{pet(i)},{i % 3}")


@needs(r"--group-pattern 'video(\d+)'")
def a_folder_for_each_video(s):
    label = pairs(s)
    folders(s, lambda i: f"{label(i)}/video{i // 2}/{i % 2}.png", label=label)


@needs("--group-column video_id")
def videos_in_a_table_of_their_own(s):
    label = pairs(s)
    folders(s, lambda i: f"{label(i)}/i{i}.png", label=label)
    s.table("frames.csv", "file,video_id", (f"i{i}.png,v{i // 2}" for i in TWENTY))


@needs()
def columns_that_are_no_subjects(s):
    header = "file,label,class_id,patient_age,lesion_type,case_id"
    flat(s, header, lambda i: f"i{i}.png,{pet(i)},{i % 2},{i % 3},{i % 4},{i}")


def ten_subjects(path, s):
    """Each subject has two images. If `path` has a split, the two are in different splits."""
    label = pairs(s)
    paths = [path.format(label=label(i), n=i // 2, k=i % 2, split=alternate(i)) for i in TWENTY]
    folders(s, paths.__getitem__, label=label)
    if "label" not in path:
        s.table("labels.csv", "file,label", (f"{paths[i]},{label(i)}" for i in TWENTY))


def alternate(i):
    return ("train", "val")[i % 2]


for name, pattern, path in [
    ("studies_of_patients", r"patient(\d+)", "patient{n}/study{k}/view1.png"),
    ("studies_within_classes", r"patient(\d+)", "{label}/patient{n}/study{k}/view1.png"),
    ("slices", r"patient(\d+)", "{label}/patient0{n}_slice{k}.png"),
    ("scans_first", r"patient[-_ ]([a-z\d]+)", "{label}/scan{k}_Patient-{n}f.png"),
    ("bids", r"sub[-_ ]([a-z\d]+)", "{label}/sub-0{n}_run-{k}.png"),
    ("cases", r"case[-_ .]*(?:id|no|#)?[-_ .]*([a-z-]*\d+)", "{label}/CaseID_A{n}_{k}.png"),
    ("barcodes", r"case[-_ .]*(?:id|no|#)?[-_ .]*([a-z-]*\d+)", "{label}/case_TCGA-AB-{n}_{k}.png"),
    ("clips", r"vid[-_ ]([a-z\d]+)", "{label}/VID_{n}_{k}.png"),
    ("either_way", r"(?:^|/)([a-z]?\d+)[-_ ]?patient", "{label}/0{n}_patient_{k}.png"),
    ("one_site", r"patient[-_ ]\d+[-_](\d+)[-_]", "{label}/patient_01_00{n}_{k}.png"),
    ("copies", r"case[-_ ]([a-z\d]+)", "{label}/case-1{n} ({k}).png"),
    ("ids_first", r"(?:^|/)([a-z]?\d+)[-_ ]?patient", "{label}/0{n}_patient_slice{k}.png"),
    ("years_first", r"patient(\d+)", "{label}/202{k}_patient{n}.png"),
    ("plural", r"patients[-_ ](\d+)[-_ ]", "{label}/patients_{n}_{k}.png"),
    ("in_patients", r"patients/\D*(\d+)[-_ /]", "patients/{label}/P00{n}_s{k}.png"),
    ("folders_in_patients", "patients/([^/]+)/", "patients/x{n}/{k}.png"),
]:
    answer = f"--group-pattern '{pattern}'"
    NEIGHBOURS[name] = (partial(ten_subjects, path), [answer])
    on_both_sides = partial(ten_subjects, "{split}/" + path)
    NEIGHBOURS[f"{name}_on_both_sides"] = (on_both_sides, [f"{answer} {POOL}"])


def test_patients_may_have_letters(capsys):
    label = pairs(source := Source(Path("src")))
    folders(source, lambda i: f"{label(i)}/patient{chr(65 + i // 2)}_{i % 2}.png", label=label)
    advice = "--group-pattern 'patient([a-z]{1,2})[-_ /]'"
    assert advice in refusal(capsys, main, ["prepare", "src", "out"])
    main(["prepare", "src", "out", *shlex.split(advice)])
    assert faults(source, Path("out")) is None


def test_src_itself_may_be_called_patients(capsys):
    ten_subjects("{label}/P00{n}_s{k}.png", source := Source(Path("patients")))
    advice = r"--group-pattern '^\D*(\d+)[-_ /]'"
    assert advice in refusal(capsys, main, ["prepare", "patients", "out"])
    main(["prepare", "patients", "out", *shlex.split(advice)])
    assert faults(source, Path("out")) is None


@needs()
def images_of_patients_that_are_numbered_afresh(s):
    folders(s, lambda i: f"patients/{pet(i)}/{i // 2}.png")


@needs()
def a_class_called_person_that_each_split_numbers_afresh(s):
    def label(i):
        return ("person", "car")[i % 2]

    folders(s, lambda i: f"{VAL(i)}/{label(i)}/{label(i)}_{i % 14}.png", VAL, label)


@needs()
def years_before_patients_who_are_kept_apart(s):
    folders(s, lambda i: f"{VAL(i)}/{pet(i)}/202{i % 3}_patient_{i // 2}.png", VAL)


@needs()
def studies_that_each_patient_numbers_afresh(s):
    folders(s, lambda i: f"{VAL(i)}/{pet(i)}/patient{i // 2}_study1.png", VAL)


@needs()
def names_that_are_no_subjects(s):
    def label(i):
        return ("suitcase", "video_game")[i % 2]

    folders(s, lambda i: f"{label(i)}/{label(i)}_{i // 4}_{i}.png", label=label)


@needs(f"--group-column patient_id {POOL}")
def a_patient_on_both_sides(s):
    label = pairs(s)
    header = "file,label,split,study_id,patient_id"
    flat(s, header, lambda i: f"i{i}.png,{label(i)},{alternate(i)},{i % 3},{i // 2}", label=label)


@needs("--group-column none")
def a_split_that_is_kept_despite_its_patients(s):
    folders(s, lambda i: f"{VAL(i)}/{pet(i)}/i{i}.png", VAL)
    s.table("meta.csv", "file,patient_id", (f"i{i}.png,{i % 5}" for i in TWENTY))


@pytest.mark.parametrize(
    ("flags", "path"),
    [
        ("--group-column folder", "{label}/A{n}/{k}.png"),
        ("--group-column folder2 --class-level 1", "{label}/A{n}/visit{k}/0.png"),
        (f"--group-column folder1 --class-level 2 {POOL}", "{split}/A{n}/{label}/{k}.png"),
        (r"--group-pattern '/(\d+)-'", "{label}/{n}-{k}.png"),
    ],
)
def test_any_folder_or_part_of_a_name_can_be_the_group(flags, path, capsys):
    ten_subjects(path, source := Source(Path("src")))
    follow(source, shlex.split(flags), [], capsys)
    assert len({row["group"] for row in manifest().values()}) == 10


@pytest.mark.parametrize(("pattern", "cause"), [("(", "not a regular expr"), ("x9", "not found")])
def test_a_useless_pattern_is_refused(pattern, cause, capsys):
    folders(Source(Path("src")))
    assert cause in refusal(capsys, main, ["prepare", "src", "out", "--group-pattern", pattern])


# Names and spellings


@needs("--label-value 'Size>=5=size>=5'")
def a_slip_in_a_label_with_an_equals_sign(s):
    names = ("size>=5", "size")
    flat(s, "file,label", lambda i: f"i{i}.png,{names[i % 2] if i else 'Size>=5'}")
    s.truth = {i + 1: (("size_=5", "size")[i % 2], None) for i in TWENTY}


@needs("--ignore .22")
def a_hidden_folder_that_may_be_a_class(s):
    folders(s)
    for i in range(3):
        s.image(f".22/{i}.png")
        s.image(f".thumbnails/{i}.png")


@needs("--ignore masks")
def masks_beside_class_folders(s):
    folders(s)
    s.image("masks/i0.png")


@needs()
def classes_that_mention_splits(s):
    names = ("train_station", "test_tube", "dev_board", "kitchen")
    folders(s, lambda i: f"{names[i % 4]}/i{i}.png", label=lambda i: names[i % 4])


@needs()
def a_class_called_train_within_splits(s):
    names = ("bus", "train")
    folders(s, lambda i: f"{VAL(i)}/{names[i % 2]}/i{i}.png", VAL, lambda i: names[i % 2])


@needs()
def a_class_called_train_in_a_table(s):
    names = ("bus", "train")
    flat(s, "file,vehicle", lambda i: f"i{i}.png,{names[i % 2]}", label=lambda i: names[i % 2])


@needs("--split-value test=none")
def a_class_called_test(s):
    names = ("control", "test")
    folders(s, lambda i: f"{names[i % 2]}/i{i}.png", label=lambda i: names[i % 2])


def test_a_column_is_not_blamed_for_a_folder(capsys):
    NEIGHBOURS["a_fourth_folder"][0](Source(Path("src")))
    assert "--split-column" not in refusal(capsys, main, ["prepare", "src", "out"])


@needs()
def folders_that_repeat_labels_called_valid_and_test(s):
    names = ("valid", "test", "train", "expired")
    folders(s, lambda i: f"{names[i % 4]}/i{i}.png", label=lambda i: names[i % 4])
    s.table("labels.csv", "file,label", (f"i{i}.png,{names[i % 4]}" for i in TWENTY))


@needs("--split-value valid=none", "--class-level 1")
def valid_and_invalid_with_folders_within(s):
    names = ("valid", "invalid")
    folders(s, lambda i: f"{names[i % 2]}/{'ab'[i // 10]}/{i}.png", label=lambda i: names[i % 2])


@needs()
def a_no_break_space(s):
    spelt = ("big cat", "dog", "big\xa0cat", "dog\xa0")
    flat(s, "file,label", lambda i: f"i{i}.png,{spelt[i % 4]}", label=lambda i: spelt[i % 2])


@needs("--label-value Cat=cat")
def a_slip_of_case(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i) if i else 'Cat'}")


@needs("--labels-as-written")
def a_class_called_na(s):
    names = ("EU", "NA")
    flat(s, "file,label", lambda i: f"i{i}.png,{names[i % 2]}", label=lambda i: names[i % 2])


@needs()
def labels_with_commas_and_shared_words(s):
    names = ("tench, Tinca tinca", "red apple", "green apple", "red pepper")
    flat(s, "file,label", lambda i: f'i{i}.png,"{names[i % 4]}"', label=lambda i: names[i % 4])


@needs()
def one_hot_floats_with_an_unused_class(s):
    flat(s, "image,cat,dog,UNK", lambda i: f"i{i},{1 - i % 2}.0,{i % 2}.0,0.0", name="truth.csv")


@needs("--label-column cat,dog")
def one_hot_columns_beside_another(s):
    flat(s, "image,site,cat,dog", lambda i: f"i{i},s{i % 3},{1 - i % 2},{i % 2}")


@needs("--label-value None=")
def one_hot_rows_of_zeros(s):
    def label(i):
        return pet(i) if i > 3 else None

    flat(s, "id,cat,dog", lambda i: f"i{i},{label(i) == 'cat'},{label(i) == 'dog'}", label=label)


@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_neighbour_of_those(name, capsys):
    build, answers = NEIGHBOURS[name]
    build(source := Source(Path("src")))
    follow(source, [], answers, capsys)


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("labels", ["scab", "rust", "scab rust", "healthy"]),
        ("tags", ["clear primary", "clear primary road", "clear primary water", "cloudy"]),
        ("label", ["1 5", "2", "1 7", "3"]),
        ("label", ['"cat, dog"', "cat", "dog", "eel"]),
        ("label", ["cat;dog", "cat", "eel", "eel"]),
        ("label", ["\"['a', 'b']\"", "['c']", "['d']", "['e']"]),
        ("cat,dog", ["1,0", "0,1", "1,1", "1,0"]),
    ],
)
def test_several_labels_are_refused_as_such(header, cells, capsys):
    flat(Source(Path("src")), f"file,{header}", lambda i: f"i{i}.png,{cells[i % 4]}")
    assert "several labels" in refusal(capsys, main, ["prepare", "src", "out"])

"""Small data sets as people publish them, each with the right outcome for `vision-recipes prepare`.

An image's colour is its number, so the result is judged by pixels and not by names.
"""

import io
import json
import tarfile
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

READ, MAY_ASK, REFUSE = "must be read", "may ask for a flag", "must be refused"
CASES = {}


class Source:
    def __init__(self, root):
        self.root, self.count = root, 0
        self.truth = {}  # image number: (class, split); the split is None where SRC gives none
        self.together = []  # sets of image numbers that must stay in one split

    def pixels(self, label=None, split=None):
        """A new image. One without a label must not reach DEST."""
        self.count += 1
        if label is not None:
            self.truth[self.count] = (str(label), split)
        file = io.BytesIO()
        Image.new("RGB", (8, 8), (self.count % 256, self.count // 256, 7)).save(file, "PNG")
        return file.getvalue()

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)

    def image(self, name, label=None, split=None):
        self.write(name, self.pixels(label, split))

    def table(self, name, header, rows, encoding="utf-8"):
        self.write(name, "".join(f"{row}\n" for row in [header, *rows] if row).encode(encoding))

    def parquet(self, name, images, **columns):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        cells = [{"bytes": image, "path": None} for image in images]
        pq.write_table(pa.table({"image": cells, **columns}), self.root / name)

    def tar(self, name, members):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(self.root / name, "w") as archive:
            for member, content in members:
                content = content.encode() if isinstance(content, str) else content
                info = tarfile.TarInfo(member)
                info.size = len(content)
                archive.addfile(info, io.BytesIO(content))


def case(outcome, *flags):
    def register(build):
        CASES[build.__name__] = (build, outcome, flags)

    return register


def pet(i):
    return ("cat", "dog")[i % 2]


def flat(s, header, row, split=lambda i: None, label=pet, name="labels.csv", file="images/i{}.png"):
    """Twenty images in one folder, and a table with `row(i)` for each."""
    for i in range(20):
        s.image(file.format(i), label(i), split(i))
    s.table(name, header, map(row, range(20)))


def last_six(name):
    return lambda i: name if i >= 14 else "train"


def last_eight(i):
    return "train" if i < 12 else "val" if i < 16 else "test"


# Sources with two candidates for the labels


@case(READ)
def folders_and_a_split_table(s):
    split = last_six("val")
    for i in range(20):
        s.image(f"{pet(i)}/i{i}.png", pet(i), split(i))
    s.table("split.csv", "filename,split", (f"{pet(i)}/i{i}.png,{split(i)}" for i in range(20)))


@case(MAY_ASK)
def folders_and_a_licence_table(s):
    for i in range(20):
        s.image(f"{pet(i)}/i{i}.png", pet(i))
    rows = (f"{pet(i)}/i{i}.png,{'CC0' if i < 14 else 'CC-BY'}" for i in range(20))
    s.table("licenses.csv", "filename,license", rows)


@case(READ)
def folders_to_train_and_a_table_to_validate(s):
    for i in range(20):
        s.image(f"train/{pet(i)}/t{i}.png", pet(i), "train")
    for i in range(10):
        s.image(f"val/v{i}.png", pet(i), "val")
    s.table("val.csv", "file,label", (f"v{i}.png,{pet(i)}" for i in range(10)))


@case(REFUSE)
def empty_label_column(s):
    flat(s, "file,label,split", lambda i: f"i{i}.png,,{last_six('val')(i)}")


@case(READ)
def json_lines_beside_storage_folders(s):
    rows = [{"file_name": f"batch{i // 10}/{i}.png", "label": pet(i)} for i in range(20)]
    for row in rows:
        s.image(row["file_name"], row["label"])
    s.table("metadata.jsonl", "", map(json.dumps, rows))


@case(READ)
def list_of_paths_and_labels(s):
    for i in range(20):
        s.image(f"part{i // 10}/i{i}.png", pet(i))
    s.table("labels.txt", "", (f"part{i // 10}/i{i}.png {pet(i)}" for i in range(20)))


@case(MAY_ASK)
def json_beside_each_image(s):
    for i in range(20):
        s.image(f"0000{i // 10}/{i:09}.png", pet(i))
        s.write(f"0000{i // 10}/{i:09}.json", json.dumps({"label": pet(i)}))


@case(REFUSE)
def images_and_annotations(s):
    for i in range(12):
        s.image(f"images/{pet(i)}_{i}.png")
        s.image(f"annotations/trimaps/{pet(i)}_{i}.png")
    s.table("annotations/trainval.txt", "", (f"{pet(i)}_{i} {i % 2 + 1} 1 1" for i in range(12)))


@case(MAY_ASK, "--label-column", "choice")
def row_numbers_that_look_like_files(s):
    names = sorted(f"{i}.png" for i in range(1, 31))
    labels = {name: pet((int(name[:-4]) - 1) // 10) for name in names}
    for name in names:
        s.image(f"photos/{name}", labels[name])
    rows = (f"{n},{labels[x]},/data/upload/1/{n * 4099:08x}-{x}" for n, x in enumerate(names, 1))
    s.table("export.csv", "annotation_id,choice,image", rows)


@case(MAY_ASK)
def missing_file_with_a_mask_of_its_name(s):
    for i in range(20):
        s.image(f"masks/{i}.png")
        if i != 3:
            s.image(f"images/{i}.jpg", pet(i))
    s.table("labels.csv", "file,label", (f"{i}.jpg,{pet(i)}" for i in range(20)))


@case(READ)
def captions_beside_a_two_part_suffix(s):
    members = []
    for i in range(20):
        members += [(f"{i}.png", s.pixels(i % 2)), (f"{i}.label.cls", str(i % 2))]
        members.append((f"{i}.txt", f"a photograph, number {i % 4}"))
    s.tar("shard-0.tar", members)


# Splits


@case(READ)
def three_splits(s):
    for i in range(20):
        s.image(f"{last_eight(i)}/{pet(i)}/i{i}.png", pet(i), last_eight(i))


@case(MAY_ASK)
def public_and_private_test(s):
    usage = {"train": "Training", "val": "PublicTest", "test": "PrivateTest"}
    flat(s, "file,label,Usage", lambda i: f"i{i}.png,{pet(i)},{usage[last_eight(i)]}", last_eight)


@case(MAY_ASK)
def trainval_and_test(s):
    split = last_six("test")
    flat(
        s,
        "file,label,split",
        lambda i: f"i{i}.png,{pet(i)},{'test' if i >= 14 else 'trainval'}",
        split,
    )


@case(MAY_ASK)
def only_validation_is_marked(s):
    flat(s, "file,label,split", lambda i: f"i{i}.png,{pet(i)},{'val' * (i >= 14)}", last_six("val"))


@case(MAY_ASK)
def is_train(s):
    flat(s, "file,label,is_train", lambda i: f"i{i}.png,{pet(i)},{int(i < 14)}", last_six("val"))


@case(MAY_ASK)
def all_labels_beside_a_test_table(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}", last_six("test"))
    s.table("test.csv", "file,label", (f"i{i}.png,{pet(i)}" for i in range(14, 20)))


@case(MAY_ASK)
def placeholder_test_labels(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{pet(i)}", name="train.csv", file="train/i{}.png")
    for i in range(8):
        s.image(f"test/t{i}.png")
    s.table("test.csv", "file,label", (f"t{i}.png,cat" for i in range(8)))


@case(MAY_ASK)
def unknown_split_in_parquet(s):
    images = [s.pixels(pet(i), last_eight(i)) for i in range(20)]
    splits = [last_eight(i).replace("test", "test_ood") for i in range(20)]
    s.parquet("data.parquet", images, label=[pet(i) for i in range(20)], split=splits)


@case(READ)
def split_under_another_heading_in_parquet(s):
    split = last_six("test")
    images = [s.pixels(pet(i), split(i)) for i in range(20)]
    s.parquet(
        "data.parquet", images, label=list(map(pet, range(20))), set=list(map(split, range(20)))
    )


@case(READ)
def splits_inside_a_tar(s):
    members, split = [], last_six("test")
    for i in range(20):
        key = f"pets/{split(i)}/{i}"
        members += [(f"{key}.png", s.pixels(i % 2, split(i))), (f"{key}.cls", str(i % 2))]
    s.tar("data.tar", members)


@case(READ)
def identical_files(s):
    for i in range(40):
        image = s.pixels(pet(i))
        s.write(f"{pet(i)}/i{i}.png", image)
        s.write(f"{pet(i)}/i{i} (1).png", image)


def lesions(s):
    for i in range(80):
        s.image(f"images/p{i}.png", pet(i // 2))
    s.together = [{i, i + 1} for i in range(1, 80, 2)]
    s.table(
        "meta.csv", "lesion_id,image_id,label", (f"L{i // 2},p{i},{pet(i // 2)}" for i in range(80))
    )


CASES["several_images_of_one_subject"] = (lesions, MAY_ASK, ())
CASES["subjects_by_flag"] = (lesions, READ, ("--group-column", "lesion_id"))

# Names that only look like splits or junk


@case(READ)
def test_tube(s):
    for i in range(30):
        s.image(f"{('beaker', 'flask', 'test_tube')[i % 3]}/i{i}.png", i % 3)
    names = (f"{('beaker', 'flask', 'test_tube')[i % 3]}/i{i}.png,{i % 3}" for i in range(30))
    s.table("labels.csv", "file,label", names)


@case(MAY_ASK)
def bus_car_and_train(s):
    for i in range(30):
        label = ("bus", "car", "train")[i % 3]
        inner = ("old/", "new/")[i % 2] if label == "train" else ""
        s.image(f"{label}/{inner}i{i}.png", label)


@case(READ)
def valid_and_invalid(s):
    for i in range(20):
        label = ("valid", "invalid")[i % 2]
        s.image(f"{label}/i{i}.png", label)


@case(MAY_ASK)
def class_that_looks_like_junk(s):
    for i in range(30):
        label = ("cat", "dog", "~approx~")[i % 3]
        s.image(f"{label}/i{i}.png", label)


# Tables as spreadsheets and scripts save them


@case(READ)
def windows_encoding(s):
    names = ("Käfer", "Möwe")
    for i in range(20):
        s.image(f"images/i{i}.png", names[i % 2])
    s.table("labels.csv", "file;label", (f"i{i}.png;{names[i % 2]}" for i in range(20)), "cp1252")


@case(READ)
def workbook(s):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.append(["file", "label"])
    for i in range(20):
        s.image(f"part{i // 10}/i{i}.png", pet(i))
        book.active.append([f"i{i}.png", pet(i)])
    book.save(s.root / "labels.xlsx")


@case(READ)
def ids_without_their_zeros(s):
    flat(s, "id,label", lambda i: f"{i},{pet(i)}", file="images/{:04}.png")


@case(READ)
def paths_of_another_machine(s):
    flat(s, "path,label", lambda i: f"/mnt/old/export/i{i}.png,{pet(i)}")


@case(READ)
def labels_as_floats(s):
    flat(s, "file,label", lambda i: f"i{i}.png,{i % 2}{'.0' * (i >= 10)}", label=lambda i: i % 2)


@case(MAY_ASK)
def missing_labels(s):
    blanks = ("NA", "nan", "#N/A", "NULL")

    def row(i):
        return f"i{i}.png,{pet(i) if i < 12 else blanks[i % 4]}"

    flat(s, "file,label", row, label=lambda i: pet(i) if i < 12 else None)


@case(READ)
def one_hot_columns(s):
    flat(s, "filename, cat, dog", lambda i: f"i{i}.png, {1 - i % 2}, {i % 2}", name="_classes.csv")


@case(REFUSE)
def several_labels_in_a_cell(s):
    flat(s, "image,labels", lambda i: f"i{i}.png,{('scab', 'rust', 'scab|rust', 'healthy')[i % 4]}")


@case(REFUSE)
def lists_of_labels_in_parquet(s):
    images = [s.pixels() for _ in range(20)]
    s.parquet(
        "train.parquet", images, label=[[0, i % 2] for i in range(20)], source=["a", "b"] * 10
    )


def faults(source, dest):
    """What is wrong with the data set in `dest`, or None."""
    found = {}
    for path in dest.glob("*/*/*"):
        red, green, _ = Image.open(path).convert("RGB").getpixel((0, 0))
        found.setdefault(red + 256 * green, set()).add(path.relative_to(dest).parts[1::-1])
    given = {split for _, split in source.truth.values()}
    wrong = Counter("extra" for number in found if number not in source.truth)
    for number, (label, split) in source.truth.items():
        places = found.get(number, set())
        if split == "test" and "val" not in given:
            split = "val"  # a labelled test split validates if nothing else does
        if len(places) != 1:
            wrong["in two places" if places else "lost"] += 1
        elif min(places)[0] != label:
            wrong["mislabelled"] += 1
        elif split and min(places)[1] != split:
            wrong["in the wrong split"] += 1
    for group in source.together:
        wrong["parted from its subject"] += len({s for n in group for _, s in found.get(n, ())}) > 1
    return ", ".join(f"{count} {kind}" for kind, count in wrong.items() if count) or None

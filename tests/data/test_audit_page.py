"""What audit.html contains, and what it does in headless Chromium."""

import base64
import codecs
import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vision_recipes.cli import main
from vision_recipes.data.audit.findings import Doubt, Findings, Group, Pair
from vision_recipes.data.audit.listing import list_entries
from vision_recipes.data.audit.outputs import write_findings
from vision_recipes.text import original_text

from support import words
from support.pages import read_page, text

AWKWARD = ["</script><img src=x>", '=1+1, "two";\nlines', "caf\udce9 <!--"]  # \udce9: not UTF-8
QUIET = """--disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync"""


@pytest.fixture(autouse=True)
def few_folds(monkeypatch):
    monkeypatch.setattr("vision_recipes.data.audit.labels.FOLDS", 2)


def plant(root, names, size=(8, 8)):
    """Images of noise, and findings of them in which nothing is wrong yet."""
    for seed, name in enumerate(names):
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(noise).resize(size).save(path)
    listed = {entry.name: entry for entry in list_entries(Path(root))}
    features = np.random.default_rng(0).normal(size=(len(names), 4))
    found = Findings(Path(root).resolve(), [listed[name] for name in names], np.float32(features))
    found.copies, found.alike, found.groups, found.doubts = [], [], [], []
    found.oddest_first = found.images[::-1]
    return found


def doubt(found, images, suggested):
    found.doubts = [Doubt(image, suggested, 0.9, 0) for image in images]


def write(found, output="out"):
    write_findings(found, [], Path(output))
    return Path(output, "audit.html").resolve()


def data_of(path):
    return json.loads(read_page(path).find(".//script[@id='data']").text)


def names_in(data, section):
    return [data["images"][i]["name"] for case in data["cases"][section] for i in case["images"]]


def sizes_in(data):
    files = (base64.b64decode(image["src"].partition(",")[2]) for image in data["images"])
    return {Image.open(io.BytesIO(file)).size for file in files}


def test_images_shrink_to_fit_and_then_the_mildest_cases_go(monkeypatch):
    names = [f"a/{number:02}.jpg" for number in range(10)]
    found = plant("data", names, size=(800, 200))
    doubt(found, found.images[:8], "b")
    found.alike, found.oddest_first = [Pair(*found.images[8:], 0.9, "alike")], found.images[:1]
    page = write(found)
    assert sizes_in(data_of(page)) == {(640, 160)} and "are not shown" not in text(read_page(page))
    images = sum(len(image["src"]) for image in data_of(page)["images"])
    rest = page.stat().st_size - images

    def within(budget):
        monkeypatch.setattr("vision_recipes.data.audit.page.MAX_BYTES", budget)
        assert write(found).stat().st_size < budget + 1000  # the signature and the notes
        return data_of(page)

    smaller = within(rest + images * 9 // 10)
    assert sizes_in(smaller) == {(512, 128)} and names_in(smaller, "labels") == names[:8]
    fewer = within(rest + images // 5)
    shown = names_in(fewer, "labels")
    assert sizes_in(fewer) == {(224, 56)} and names_in(fewer, "alike") == names[8:]
    assert 0 < len(shown) < 8 and shown == names[: len(shown)]
    assert f"Doubtful labels that are not shown: {8 - len(shown)}." in text(read_page(page))


def test_the_data_about_images_and_classes_counts_too(monkeypatch):
    for name, value in {"MAX_BYTES": 200_000, "CLASS_BYTES": 20_000, "COUNTED_CLASSES": 5}.items():
        monkeypatch.setattr(f"vision_recipes.data.audit.page.{name}", value)
    found = plant("data", [f"{'<' * 200}/{number}.png" for number in range(2)])
    found.classes += [f"{number}{'<' * 200}" for number in range(1000)]
    found.alike = [Pair(*found.images, 0.9, "alike")] * 3000
    page = write(found)
    assert 190_000 < page.stat().st_size < 201_000
    data, said = data_of(page), text(read_page(page))
    assert f"Pairs that are not shown: {3000 - len(data['cases']['alike']):,}." in said
    assert f"room only for the first {len(data['classes'])} classes" in said
    assert "Only the first 5 classes are counted" in said


def test_only_the_same_files_at_the_same_path_share_their_decisions():
    def key(found):
        return data_of(write(found))["dataset"]

    found = plant("data", ["a/0.png", "b/1.png"])
    first = key(found)
    doubt(found, found.images, "b")
    assert key(found) == first
    shutil.copytree("data", "elsewhere")
    found.root = Path("elsewhere").resolve()
    assert key(found) != first
    assert key(plant("data", ["a/0.png", "b/1.png"], size=(9, 9))) != first


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium (Debian: chromium)")
    from playwright.sync_api import sync_playwright

    as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # root cannot use Chromium's sandbox
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=QUIET.split(),
            chromium_sandbox=not as_root,
        )


class Tab:
    """A browser's tab, which notes every error, and every request for more than the page."""

    def __init__(self, context, faults):
        self.page = context.new_page()
        self.page.on("pageerror", lambda error: faults.append(error))
        self.page.on("console", lambda message: faults.append(message.text))
        self.page.on("request", lambda it: it.url.endswith("/audit.html") or faults.append(it.url))

    def open(self, path):
        self.page.goto(path.as_uri())
        return self

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def click(self, name, card=None):
        within = self.page if card is None else self.page.locator(".card").nth(card)
        within.get_by_role("button", name=name).click()

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def save(self):
        """Save decisions.csv, and give its rows as the names that they stand for."""
        with self.page.expect_download() as download:
            self.click("Save decisions.csv")
        download.value.save_as(download.value.suggested_filename)
        content = Path("decisions.csv").read_bytes()
        header, *rows = csv.reader(io.StringIO(content.decode("utf-8-sig"), newline=""))
        assert content.startswith(codecs.BOM_UTF8) and header == ["path", "label"]
        assert not any(cell.startswith("=") for row in rows for cell in row)
        return {original_text(path): original_text(label) for path, label in rows}


@pytest.fixture
def new_tab(browser):
    faults = []
    with browser.new_context() as context:
        yield lambda: Tab(context, faults)
    assert faults == []


@pytest.mark.slow
def test_decisions_by_mouse_and_keys_outlast_a_reload_and_revise_applies_them(new_tab):
    cats = [f"train/cat/{number:02}.png" for number in range(14)]
    copies = [f"train/dog/copy{number:02}.png" for number in range(14)]
    others = ["train/fox/0.png", "val/cat/wrong.png", "val/dog/0.png", "val/fox/0.png"]
    found = plant("data", cats + copies + others)
    doubt(found, [*found.images[:14], found.images[-3]], "dog")
    found.groups = [Group(found.images[14:28], [1.0])]
    found.alike = [Pair(found.images[0], found.images[-1], 0.9, "alike")]
    page = write(found)
    tab = new_tab().open(page)

    assert tab.texts(".file") == cats[:12]
    tab.press("a", "k", "r", "l", "o", "ArrowDown", "ArrowDown", "Enter")  # o finds dog and fox
    tab.press("r", "r", "u", "Control+z", "ArrowRight", "l", "r", "Escape")
    assert tab.texts(".verdict")[:6] == ["now dog", "kept", "removed", "now fox", "", ""]
    tab.click("Remove", card=6)
    tab.click("Keep", card=6)
    tab.click("Relabel", card=7)
    tab.page.locator("#matches").get_by_text("fox").click()
    tab.click("Next")
    assert tab.texts(".file") == [*cats[12:], "val/cat/wrong.png"]
    tab.click("Accept dog", card=2)
    tab.click("Copies")
    tab.click("Keep only this copy", card=1)  # which reaches the group's second page too
    tab.click("Alike")
    assert tab.texts(".verdict") == ["now dog", ""]
    tab.click("Remove", card=1)

    tab.page.reload()
    assert tab.texts(".verdict") == ["now dog", "removed"]
    tab.click("Undo")
    labels = {cats[0]: "dog", cats[1]: "cat", cats[2]: "", cats[3]: "fox", cats[6]: "cat"}
    labels |= {cats[7]: "fox", "val/cat/wrong.png": "dog"}
    labels |= dict.fromkeys(copies, "") | {copies[1]: "dog"}
    assert tab.save() == {str(found.root / name): label for name, label in labels.items()}

    main(words("revise data revised --decisions decisions.csv"))
    expected = {
        Path("data", image.name).read_bytes(): (image.split, labels.get(image.name, image.label))
        for image in found.images
        if labels.get(image.name) != ""
    }
    revised = {path.read_bytes(): path.parts[1:3] for path in Path("revised").rglob("*.png")}
    assert revised == expected

    # A second tab of this page shares the decisions, and another data set's page has none.
    second = new_tab().open(page)
    second.press("u")
    tab.page.get_by_text("2 kept, 4 relabelled, 1 removed").wait_for()
    second.open(write(plant("other", cats), "other-out"))
    assert second.texts("#tally") == ["0 kept, 0 relabelled, 0 removed"]


@pytest.mark.slow
def test_names_stay_text_among_a_thousand_classes_and_without_storage(new_tab):
    names = [f"{name}/{name}.png" for name in AWKWARD]
    found = plant("data", [*names, "loose.png", "stray.png"])
    found.classes += [f"class {number}" for number in range(1000, 0, -1)]
    doubt(found, found.images[:3], "'-x")
    tab = new_tab()
    tab.page.add_init_script("Object.defineProperty(window, 'localStorage', {get() { throw 0 }})")
    tab.open(write(found))
    assert "cannot store your decisions" in tab.page.get_by_role("alert").inner_text()
    assert tab.texts(".file")[0] == names[0]
    assert tab.texts(".label")[1:] == [r'=1+1, "two";\nlines', r"caf\udce9 <!--"]

    tab.press("a", "k", "k")
    tab.click("Unlike any other")
    tab.press("l", *"CLASS 7", "Enter")  # before class 799 and class 70
    tab.press("k")  # an image without a label, for which a row would mean its removal
    labels = dict(zip([*names, "stray.png"], ["'-x", *AWKWARD[1:], "class 7"]))
    assert tab.save() == {str(found.root / name): label for name, label in labels.items()}

"""Read the HTML pages of `report` and `audit`."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder


class Page(HTMLParser):
    """Builds an ElementTree, which also checks that the tags nest."""

    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data = self.tree.data

    def handle_starttag(self, tag, attributes):
        self.tree.start(tag, dict(attributes))
        if tag in ("meta", "img"):
            self.tree.end(tag)

    def handle_endtag(self, tag):
        assert self.tree.end(tag).tag == tag


def read_page(path):
    page = Page()
    page.feed(path.read_text(encoding="utf-8"))
    return page.tree.close()


def text(element):
    return " ".join("".join(element.itertext()).split())


def table(page, name):
    rows = page.findall(f".//section[@id='{name}']//tr[td]")
    return [[text(cell) for cell in row] for row in rows]


def assert_self_contained(page):
    attributes = [item for element in page.iter() for item in element.items()]
    assert page.find(".//script") is None
    assert not any(name.startswith("on") or name == "href" for name, _ in attributes)
    assert all(value.startswith("data:") for name, value in attributes if name == "src")

"""The layout of vision_recipes/, and what pyproject.toml repeats."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.metadata import requires
from importlib.util import resolve_name

import pytest

from vision_recipes.examples import EXAMPLES

from support import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path
    for path in (ROOT / "vision_recipes").rglob("*.py")
    if path.stem != "__init__" and "copy_tests" not in path.parts
}


def imports(module):
    """What a module imports with `from`, also inside its functions."""
    found = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            found |= {source, *(f"{source}.{alias.name}" for alias in node.names)}
    return found


def test_there_is_no_circle_of_imports():
    graph = {module: imports(module) & MODULES.keys() for module in MODULES}
    order = list(TopologicalSorter(graph).static_order())  # which raises on a circle
    assert order.index("vision_recipes.examples") < order.index("vision_recipes.cli")


def test_no_module_imports_an_example_by_itself():
    tops = {name.partition(".")[0] for module in MODULES for name in imports(module)}
    assert "pathlib" in tops and tops.isdisjoint({*EXAMPLES, "common"})


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_extra_installs_its_example_s_requirements(example):
    installed = set()
    for line in requires("vision-recipes"):
        requirement, _, condition = line.partition(";")
        if not condition or example.replace("_", "-") in condition:
            installed |= {requirement, re.match(r"[\w-]+", requirement)[0]}
    lines = (ROOT / example / "requirements.txt").read_text().splitlines()
    assert {line.partition("#")[0].strip() for line in lines} - {""} <= installed

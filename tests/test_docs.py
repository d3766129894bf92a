"""The docs' code runs, their links lead somewhere, and their generated parts are current."""

import importlib
import os
import re
import runpy
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```$", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.relative_to(ROOT).as_posix())


def python_blocks(text):
    """Each block, after as many empty lines as make a traceback show its place in the page."""
    return [
        "\n" * text.count("\n", 0, block.start("code")) + re.sub(f"(?m)^{block['indent']}", "", block["code"])
        for block in FENCED.finditer(text)
        if block["language"] == "python"
    ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    broken = []
    for link in map(urlsplit, re.findall(r"\]\(([^)\s]+)", prose)):
        target = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (not target.exists() or (link.fragment and link.fragment not in anchors(target))):
            broken.append(link.geturl())
    return broken


@each(page for page in PAGES if "```python" in read(page))
def test_the_code_runs(page, monkeypatch):
    # A real module, so that the page's classes can be pickled and be dataclasses.
    module = types.ModuleType(f"page_{page.stem}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    blocks = python_blocks(read(page))
    assert len(blocks) == read(page).count("```python")
    with mock.patch.dict(os.environ):
        for block in blocks:
            exec(compile(block, str(page), "exec"), vars(module))


@each(PAGES)
def test_the_relative_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_the_contents_list_every_page():
    listed = set(re.findall(r"\]\(([\w/]+\.md)", read(ROOT / "docs" / "index.md")))
    assert listed | {"index.md"} == {page.relative_to(ROOT / "docs").as_posix() for page in PAGES[2:]}


def test_the_pages_that_the_source_names_exist():
    sources = [path for folder in ("runtime", "plugins", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/]+\.md", read(path))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_a_broken_link_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## The `fit` call\n[a](#the-fit-call) [b](page.md#no) [`c`](gone.md) [d](https://example.org) `e[0](f)`"
    )
    assert broken_links(page) == ["page.md#no", "gone.md"]


@each(page for page in PAGES if "<!-- generated:" in read(page))
def test_the_generated_parts_are_current(page):
    refreshed = runpy.run_path(str(ROOT / "docs" / "generate.py"))["refreshed"]
    assert refreshed(read(page)) == read(page), "Run `python docs/generate.py`."


@pytest.mark.parametrize("package", ["", ".callbacks", ".loggers", ".loops", ".testing"])
def test_the_reference_has_every_exported_name(package):
    names = set(importlib.import_module(f"stepwell{package}").__all__) - {"__version__"}
    assert names <= set(re.findall(r"^### (\w+)$", read(ROOT / "docs" / "api.md"), re.MULTILINE))


@pytest.mark.slow
def test_the_script_of_the_distributed_guide_prints_what_the_guide_says(tmp_path):
    # Its ranks run the script again, so it can't run inside pytest like the other blocks.
    text = read(ROOT / "docs" / "distributed.md")
    [script] = [block["code"] for block in FENCED.finditer(text) if block["language"] == "py"]
    (tmp_path / "train.py").write_text(script, encoding="utf-8")
    ended = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    assert f"prints `{ended.stdout.splitlines()[-1]}`" in text

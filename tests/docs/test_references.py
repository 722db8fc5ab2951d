"""What the docs point at exists, and what exists is in the docs."""

import re
import runpy
from functools import cache
from itertools import pairwise

from msgspec.structs import asdict

from dsec.config import Config, Section
from dsec.config.burst import Pool
from libdsec.submission.options import FLAGS, long_flag
from tests.docs.pages import PAGES, ROOT, spans_of, tokens_of


@cache
def anchors_of(page):
    """As GitHub makes them."""
    anchors = []
    for opening, heading in pairwise(tokens_of(page)):
        if opening.type == "heading_open":
            text = "".join(span.content for span in heading.children)
            anchors.append(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-"))
    repeats = (f"{name}-{n}" for name in anchors for n in range(1, anchors.count(name)))
    return {*anchors, *repeats}


@cache
def links_of(page):
    """The file and the anchor of each link or picture that stays in the project."""
    targets = [span.attrs.get("href") or span.attrs.get("src") for span in spans_of(page)]
    targets += re.findall(r'<img src="(.*?)"', page.read_text())
    parts = [target.partition("#") for target in targets if target and "://" not in target]
    return [((page.parent / (path or page.name)).resolve(), anchor) for path, _, anchor in parts]


def test_every_link_leads_to_a_file_and_every_anchor_to_a_heading():
    links = [(page, *link) for page in PAGES for link in links_of(page)]
    assert len(links) > len(PAGES)
    assert not [
        f"{page.name}: {file}#{anchor}"
        for page, file, anchor in links
        if not file.exists() or (anchor and anchor not in anchors_of(file))
    ]


def test_the_index_has_every_page():
    index = ROOT / "docs/README.md"
    assert not {*ROOT.glob("docs/*.md")} - {index} - {file for file, _ in links_of(index)}


def test_every_file_and_test_that_a_page_names_exists():
    folders = {path.name for path in ROOT.iterdir() if path.is_dir()}
    tests = "".join(path.read_text() for path in ROOT.glob("tests/**/test_*.py"))

    def is_missing(word):
        if re.fullmatch(r"[\w./-]+/[\w.-]*", word) and word.partition("/")[0] in folders:
            return not (ROOT / word).exists()
        return bool(re.fullmatch(r"test_(\w+_){3}\w+", word)) and f"def {word}(" not in tests

    assert not [
        f"{page.name}: {word}"
        for page in PAGES
        for span in spans_of(page)
        for word in span.content.split()
        if span.type == "code_inline" and is_missing(word)
    ]


def test_every_page_that_the_source_names_exists():
    sources = [
        path for path in ROOT.glob("[!.]*/**/*.py") if not path.is_relative_to(ROOT / "build")
    ]
    named = re.findall(r"\bdocs/[a-z-]+\.md", "".join(path.read_text() for path in sources))
    assert not [name for name in named if not (ROOT / name).exists()]


def test_every_flag_of_dsub_is_on_its_page():
    named = re.findall(r"--[\w-]+", (ROOT / "docs/submitting.md").read_text())
    assert not set(map(long_flag, FLAGS)) - set(named)


def test_every_setting_is_on_some_page():
    text = "".join(page.read_text() for page in PAGES)
    sections = [Pool, *Section.__subclasses__()]
    settings = {*asdict(Config()), *(key for each in sections for key in each.__struct_fields__)}
    assert not [key for key in settings if not re.search(rf"[`\[]{key}\b|\b{key} = ", text)]


def test_the_chart_shows_the_tables_figures():
    script = runpy.run_path(str(ROOT / "scripts/draw_chart.py"))
    bars = script["read_bars"](script["PAGE"].read_text())
    assert any(bar.label.startswith("DSec") for bar in bars)
    assert script["TARGET"].read_text() == script["draw"](bars), "run scripts/draw_chart.py"

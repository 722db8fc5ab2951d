"""The project's Markdown, as a reader's browser would parse it."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def spans_of(page):
    """The links, pictures, code and text within its paragraphs and tables."""
    return [span for token in tokens_of(page) for span in token.children or ()]

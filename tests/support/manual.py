"""The fenced blocks of the README and docs/. An example names a language, and an output none."""

import re
import textwrap

from tests.support.daemon import SOURCE_DIR

PAGES = {path.name: path for path in (SOURCE_DIR / "README.md", *SOURCE_DIR.glob("docs/*.md"))}


def _blocks(page):
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", PAGES[page].read_text(), re.M | re.S)
    return [(language, textwrap.dedent(text)) for language, text in fenced]


def examples(page):
    return [text for language, text in _blocks(page) if language]


def outputs(page):
    return [text for language, text in _blocks(page) if not language]


def table(page, first_heading):
    """The rows of the table whose first column has this heading, as dicts."""
    text = re.search(rf"^\| {first_heading} \|.*\n(\|.*\n)+", PAGES[page].read_text(), re.M)[0]
    headings, _, *rows = (
        [cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()
    )
    return [dict(zip(headings, row, strict=True)) for row in rows]


def example(page, words):
    """The one example on that page that has these words.

    Call it as manual.example, with two literals: that is how tests/e2e/test_manual.py knows that
    the example is tested.
    """
    (found,) = [text for text in examples(page) if words in text]
    return found


def output(page, words):
    """As `example`, for a block that shows what kcd prints."""
    (found,) = [text for text in outputs(page) if words in text]
    return found

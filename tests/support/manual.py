"""The examples of the README and docs/: their fenced blocks that name a language."""

import re
import textwrap

from tests.support.daemon import SOURCE_DIR

PAGES = {path.name: path for path in (SOURCE_DIR / "README.md", *SOURCE_DIR.glob("docs/*.md"))}


def examples(page):
    fenced = re.findall(r"^ *```(\w*)\n(.*?)^ *```$", PAGES[page].read_text(), re.M | re.S)
    return [textwrap.dedent(text) for language, text in fenced if language]


def example(page, words):
    """The one example on that page that has these words.

    Call it as manual.example, with two literals: that is how tests/e2e/test_manual.py knows that
    the example is tested.
    """
    (found,) = [text for text in examples(page) if words in text]
    return found

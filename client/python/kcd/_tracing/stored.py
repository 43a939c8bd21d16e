"""Reads the code in an operator's settings, which an exported program stores as text.

Nothing else reads traced text. In format 1, `t3` is the tensor in slot 3, `i3`, `f3` and `n3` are
the number in slot 3, and line 3 assigns `v3`. No index of a look-up has brackets of its own.
"""

from __future__ import annotations

import functools
import re

from .terms import (
    ALWAYS,
    FLOATS,
    INTEGERS,
    LOOK_UP,
    PASSED,
    PIECES,
    TENSORS,
    VALUES,
    VARIABLES,
    Term,
    Text,
    text_from,
)

_FAMILIES = {each.prefix: each for each in (TENSORS, VALUES, INTEGERS, FLOATS, PASSED)}
_USE = re.compile(
    rf"\b(?!{ALWAYS})(?:(?P<variable>{'|'.join(VARIABLES)})\b"
    rf"|(?P<prefix>[{''.join(_FAMILIES)}])(?P<slot>\d+)\b(?:\[(?P<indices>[^][]*)\])?)"
)


def read_term(code: str) -> Term:
    """Rendering the result gives `code` again."""
    pieces: list[Term] = []
    end = 0
    for use in _USE.finditer(code):
        name = VARIABLES.get(use["variable"]) or _FAMILIES[use["prefix"]][int(use["slot"])]
        term = name if use["indices"] is None else (LOOK_UP, name, read_term(use["indices"]))
        pieces += code[end : use.start()], term
        end = use.end()
    return PIECES, *pieces, code[end:]


@functools.lru_cache(256)
def read_text(code: str) -> Text:
    return text_from((*map(read_term, code.split("\n")),) if code else ())

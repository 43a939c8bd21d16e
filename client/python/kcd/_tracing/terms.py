"""Traced code as data, from which its text is rendered.

A term is a Name, a str or a tuple. A str is a literal, which uses no tensor, number or variable. A
tuple is a head and its operands, as in `("exp", x)` and `("+", x, y)`. The head is a function of
the language, an infix operator, or one of the forms below. These are plain tuples because some
functions are traced at every call, and an instance of a class is much slower to make.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

Term: TypeAlias = "Name | str | tuple[Any, ...]"

# (ASSIGN, x, y) is the line `x = y`.
ASSIGN = "="
# (KEYWORD, "alpha", x) is the argument `alpha=x`.
KEYWORD = "keyword"
# (LIST, x, y) is `[x, y]`.
LIST = "list"
# (LOOK_UP, x, i, j) is `x[i, j]`.
LOOK_UP = "look up"
# Its operands side by side, for stored code, of which only the names and look-ups are known.
PIECES = "pieces"
_INFIX = frozenset(("+", "-", "*", "/", "//", "%", "**", "&", "|", "^", "<<", ">>"))
_INFIX |= {"==", "!=", "<", "<=", ">", ">="}
_WITHOUT_GRADIENT = frozenset(("size", "item", "detach"))

# True, but not a constant to the language. A mod does not depend on `b` by using it.
ALWAYS = "b >= 0"


class Name:
    """There is only one of each, so names compare by identity."""

    __slots__ = ("family", "slot", "text")

    def __init__(self, text: str, family: Family | None = None, slot: int = -1) -> None:
        self.text, self.family, self.slot = text, family, slot

    def __repr__(self) -> str:
        return f"<name {self.text}>"


class Family(dict[int, Name]):
    """The names that share a prefix, by their slots."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix

    def __missing__(self, slot: int) -> Name:
        return self.setdefault(slot, Name(f"{self.prefix}{slot}", self, slot))


TENSORS = Family("t")
# Line 3 of a trace assigns VALUES[3].
VALUES = Family("v")
# These three share the slots of a trace's numbers. One of PASSED is never compiled in.
INTEGERS, FLOATS, PASSED = Family("i"), Family("f"), Family("n")
# A mod's parameters.
VARIABLES = {text: Name(text) for text in ("score", "b", "h", "q_idx", "kv_idx")}


def is_number(name: Name) -> bool:
    return name.family is INTEGERS or name.family is FLOATS or name.family is PASSED


def render(term: Any, spell: Callable[[Name], str] = operator.attrgetter("text")) -> str:
    """`spell` gives the text of each name."""
    if type(term) is not tuple:
        return term if type(term) is str else spell(term)
    head, parts = term[0], []
    for each in term[1:]:
        # Most operands are spared a call of this function.
        kind = type(each)
        parts.append(each if kind is str else spell(each) if kind is Name else render(each, spell))
    if head == ASSIGN:
        return " = ".join(parts)
    if head in _INFIX:
        for at, each in enumerate(term[1:]):
            if type(each) is tuple and each[0] in _INFIX:
                parts[at] = f"({parts[at]})"
        return f" {head} ".join(parts)
    if head == LIST:
        return f"[{', '.join(parts)}]"
    if head == LOOK_UP:
        return f"{parts[0]}[{', '.join(parts[1:])}]"
    if head == KEYWORD:
        return "=".join(parts)
    return "".join(parts) if head == PIECES else f"{head}({', '.join(parts)})"


def names_in(term: Term, skipped: frozenset[str] = frozenset()) -> Iterator[Name]:
    """But for those that only calls of the `skipped` functions use."""
    pending = [term]
    for each in pending:
        if type(each) is Name:
            yield each
        elif type(each) is tuple and each[0] not in skipped:
            pending += each[1:]


def differentiated_in(term: Term) -> Iterator[Name]:
    """The names that can get a gradient through it."""
    return names_in(term, _WITHOUT_GRADIENT)


def with_first_index(term: Term, tensors: frozenset[Name], index: Term) -> Term:
    """For `tensors` that have gained a first dimension, in which each use of them takes `index`."""
    if type(term) is not tuple:
        return (LOOK_UP, term, index) if term in tensors else term
    head, *operands = term
    if head == LOOK_UP and operands[0] in tensors:
        rest = (with_first_index(each, tensors, index) for each in operands[1:])
        return LOOK_UP, operands[0], index, *rest
    return head, *(with_first_index(each, tensors, index) for each in operands)


class Text(str):
    """The text of some lines, by which they are compared and stored. It keeps their terms."""

    lines: tuple[Term, ...]
    # All that they use or assign.
    names: frozenset[Name]
    # Those of the tensors among them, in order.
    tensor_slots: tuple[int, ...]

    def reads(self, variable: str) -> bool:
        """Whether a mod depends on one of its parameters."""
        return VARIABLES[variable] in self.names

    def spelled(self, spell: Callable[[Name], str]) -> str:
        return "\n".join([render(line, spell) for line in self.lines])


@functools.lru_cache(256)
def text_from(lines: tuple[Term, ...]) -> Text:
    """It is cached for the mods that are traced at every call."""
    names: set[Name] = set()

    def note(name: Name) -> str:
        names.add(name)
        return name.text

    text = Text("\n".join([render(line, note) for line in lines]))
    text.lines, text.names = lines, frozenset(names)
    text.tensor_slots = (*sorted(name.slot for name in text.names if name.family is TENSORS),)
    return text

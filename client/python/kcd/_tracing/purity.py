"""Reads a function's bytecode, to tell whether it can do anything but read and compute."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
from collections.abc import Iterator, Sequence, Set
from types import CodeType
from typing import NamedTuple

_PURE_BUILTINS = """
    abs all any bool dict divmod enumerate float int isinstance iter len list map max min pow range
    reversed round slice sorted str sum super tuple type zip NotImplemented
"""
_TAKES_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")
_READS_ATTRIBUTE = (*_TAKES_ATTRIBUTE, "LOAD_SUPER_ATTR")
# A handler could catch the AttributeError of an attribute that is set later.
_HANDLERS = ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH")
# The first two read attributes whose names are not in the code.
_IMPURE = ("MATCH_CLASS", "IMPORT_NAME", "STORE_ATTR", "DELETE_ATTR", *_HANDLERS)
_WRITES_GLOBAL = ("STORE_GLOBAL", "DELETE_GLOBAL")


# A global, and the attributes that are taken straight after it, such as ("torch", "nn", "GELU").
Chain = tuple[str, ...]


class Reads(NamedTuple):
    """What a function's code names, with its comprehensions and inner functions."""

    chains: frozenset[Chain]
    attributes: frozenset[str]
    codes: tuple[CodeType, ...]


def _chains(steps: Sequence[dis.Instruction]) -> Iterator[Chain]:
    for at, step in enumerate(steps):
        if step.opname == "LOAD_GLOBAL":
            taken = itertools.takewhile(lambda x: x.opname in _TAKES_ATTRIBUTE, steps[at + 1 :])
            yield step.argval, *(each.argval for each in taken)


@functools.lru_cache(1024)
def _reads(code: CodeType, own_cells: Set[str]) -> tuple[frozenset[Chain], frozenset[str]] | None:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    attributes = frozenset(step.argval for step in steps if step.opname in _READS_ATTRIBUTE)
    chains = frozenset(_chains(steps))
    cells = {step.argval for step in steps if step.opname in ("STORE_DEREF", "DELETE_DEREF")}
    is_pure = (
        {*code.co_names} <= attributes | {chain[0] for chain in chains}
        and cells <= own_cells
        and not any(step.opname in _IMPURE + _WRITES_GLOBAL for step in steps)
        and not any(name.startswith("__") and name != "__class__" for name in attributes)
    )
    return (chains, attributes) if is_pure else None


def reads_if_pure(code: CodeType, outer_cells: Set[str] = frozenset()) -> Reads | None:
    """None if it may change an object or a variable that outlives the call.

    It may still change a list or a dict, which its caller has to look for.
    """
    # From Python 3.12, a comprehension's variable may have the name of a free one.
    own_cells = frozenset(outer_cells | ({*code.co_cellvars} - {*code.co_freevars}))
    if (own := _reads(code, own_cells)) is None:
        return None
    chains, attributes = own
    codes: tuple[CodeType, ...] = (code,)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            if (inner := reads_if_pure(constant, own_cells)) is None:
                return None
            chains, attributes = chains | inner.chains, attributes | inner.attributes
            codes += inner.codes
    return Reads(chains, attributes, codes)


def is_pure_builtin(name: str) -> bool:
    """An exception counts, since to raise one ends the call."""
    thing = getattr(builtins, name, None)
    is_exception = isinstance(thing, type) and issubclass(thing, Exception)
    return is_exception or name in _PURE_BUILTINS.split()

"""What lowers one of ATen's operators to values.

A rule takes a Builder and every argument of the operator's schema, in order, with views for
tensors. It gives a view for each result, which is then cast and laid out as PyTorch's would be.
As in eager, a 16-bit operator works in float32, and rounds once, at its end.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

Rule = Callable[..., Any]


class Rules(dict[str, Rule]):
    """By an operator's name, or by its name and overload."""

    def add(self, names: str, rule: Rule, *bound: Any) -> None:
        """The rule's first arguments are `bound`, or else the operator's name."""
        for name in names.split():
            self[name] = functools.partial(rule, *bound or [name.partition(".")[0]])

    def of(self, names: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(names.split(), rule))
            return rule

        return register

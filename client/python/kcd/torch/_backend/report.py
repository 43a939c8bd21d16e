"""The backend's options, and its account of what it did with a graph."""

from __future__ import annotations

import contextvars
import dataclasses
import difflib
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ..._library import Error, warn_user

_DEFAULTS = {"strict": False}

# In the meta of a node that kcd added, the operator that `explain` gives in its place.
KNOWN_AS = "kcd_known_as"

# While `explain` runs, the reports of the graphs that have been called.
_called: contextvars.ContextVar[list[Report] | None] = contextvars.ContextVar("kcd", default=None)


def operator_name(node: Any) -> str:
    target = node.meta.get(KNOWN_AS, node.target)
    is_aten = isinstance(target, torch._ops.OpOverload)
    return str(target) if is_aten else getattr(target, "__name__", str(target))


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    for name, value in given.items():
        if name not in _DEFAULTS:
            close = difflib.get_close_matches(str(name), _DEFAULTS, 1)
            cure = f"did you mean {close[0]!r}?" if close else f"it has {list(_DEFAULTS)}"
            raise Error(f"the kcd backend has no option {name!r}; {cure}")
        if type(value) is not bool:
            raise Error(f"the option {name!r} is {value!r}; pass True or False")
    return _DEFAULTS | dict(given)


class Account(NamedTuple):
    """How one pass is run, as `explain` lists it."""

    kernels: list[dict[str, Any]]
    left: list[dict[str, Any]]


@dataclasses.dataclass(eq=False)
class Report:
    """Of one of Dynamo's graphs, with both its passes."""

    options: dict[str, Any]
    tune: bool = False
    # By the name of each pass that has run, how its latest call was run.
    accounts: dict[str, Account] = dataclasses.field(default_factory=dict)
    # Likewise, in a mode that captures, why that call replayed no CUDA graph, or None if it did.
    uncaptured: dict[str, str | None] = dataclasses.field(default_factory=dict)
    # What must live as long as the graph.
    kept: list[Any] = dataclasses.field(default_factory=list)
    _warned: bool = False

    def failed(self, what: str, error: Error) -> str:
        """Warns or raises, and gives the reason for running `what` in PyTorch."""
        # A wrong result has the code of a failed compile, but is found only at this level.
        is_checked = error.code == "INTERNAL" and os.environ.get("KCD_REPRO_LEVEL") == "4"
        if error.code in ("FAULT", "CANCELLED") or is_checked:
            raise error
        # A process that runs from a bundle alone must learn that it is incomplete.
        if self.options["strict"] or error.code == "NOT_FOUND":
            raise Error(f"kcd cannot compile {what}: {error}", error.code) from None
        if not self._warned:
            self._warned = True
            warn_user(f"kcd cannot compile {what}, so PyTorch runs it: {error}")
        return f"kcd cannot compile it: {error}"

    def note_left(self, name: str, operator: str, reason: str) -> None:
        """Adds to the account of the pass that is running."""
        kernels, left = self.accounts[name]
        entry = {"pass": name, "operator": operator, "reason": reason}
        self.accounts[name] = Account(kernels, [*left, entry])

    def note_call(self, name: str, account: Account) -> None:
        self.accounts[name] = account
        called = _called.get()
        if called is not None and self not in called:
            called.append(self)


def explain(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Calls a module or function compiled with backend="kcd", and says how that call was run.

    Gives "options", "tuning", "kernels", "left_to_pytorch" and "cuda_graphs". A backward pass is
    there once it has run.
    """
    reports: list[Report] = []
    token = _called.set(reports)
    try:
        compiled(*args, **kwargs)
    finally:
        _called.reset(token)
    if not reports:
        raise Error(
            "this call ran no graph of kcd's; pass what "
            'torch.compile(..., backend="kcd") returned, and then its arguments'
        )
    accounts = [each for report in reports for each in report.accounts.values()]
    return {
        "options": dict(reports[0].options),
        "tuning": reports[0].tune,
        "kernels": [dict(each) for account in accounts for each in account.kernels],
        "left_to_pytorch": [dict(each) for account in accounts for each in account.left],
        "cuda_graphs": [
            {"pass": name, "replayed": reason is None, "reason": reason}
            for report in reports
            for name, reason in report.uncaptured.items()
        ],
    }

"""The kernels of one traced text: what is compiled in, what is passed, and under which names."""

from __future__ import annotations

import keyword
import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, wait
from typing import Any

import torch

from .. import _background, _library
from .._attachments import require_memory
from .._kernel import Kernel, compiler_for, prepare_tuning
from .._library import Error
from .terms import PASSED, TENSORS, Name, is_number
from .trace import Traced

_MOST_REMEMBERED = 512
_RESERVED = re.compile(r"[ntv]\d+|out\d+|(u?int|b?float)\d*(_.*)?|inf|nan|pi|bool")
_RESERVED_IN_ATTENTION = re.compile(
    r"(grad|full|out\d*)(_.*)?|(q|kv)_(idx|indices|num_blocks)|b|h|score|query|key|value|lse"
    r"|max_scores|batch|heads|query_length|key_length|dropout_seed"
)
_PLACE = re.compile(r"(?:\w+\.(\w+), line (\d+), column \d+: )([^\n]*).*", re.DOTALL)

# The request's `kernel` field, given the texts and the names of the captured tensors.
Family = Callable[[Sequence[str], Sequence[str]], dict[str, Any]]


def describe(name: str, tensor: torch.Tensor) -> dict[str, Any]:
    require_memory(name, tensor)
    address = tensor.data_ptr()
    return {
        "name": name,
        "dtype": tensor.dtype,
        "shape": tensor.shape,
        "strides": tensor.stride(),
        "alignment": min(address & -address, 16) or 16,
    }


def target_of(device: torch.device) -> dict[str, Any]:
    """The field that has a request compiled for this GPU, whichever is the thread's current one."""
    return {"target": str(device)} if device.type == "cuda" else {}


def literal(number: float) -> str:
    if number == -(2**63) and type(number) is int:
        return f"({number + 1} - 1)"
    return f"({number!r})" if math.copysign(1, number) < 0 else repr(number)


def _scalar_dtype(number: float) -> str:
    if type(number) is float:
        return "float64"
    return "int32" if -(2**31) <= number < 2**31 else "int64"


class Program:
    """A number is compiled in until it changes. From then on it is passed at launch."""

    def __init__(self, traced: Traced) -> None:
        self.texts = traced.texts
        variables, self._places = traced.sources()
        reserved = (_RESERVED, _RESERVED_IN_ATTENTION) if traced.are_mods else (_RESERVED,)
        self.names: list[str] = []
        for slot, variable in enumerate(variables or [""] * len(traced.tensors)):
            name = variable.rpartition(".")[2]
            usable = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
            taken = name in self.names or any(each.fullmatch(name) for each in reserved)
            self.names.append(name if usable and not taken else TENSORS[slot].text)
        self._warned: set[str] = set()
        self._first = Variant(self, traced.numbers, {})
        numbers = {name for text in self.texts for name in text.names if is_number(name)}
        self._used = sorted({name.slot for name in numbers})
        self._always_passed = [name.slot for name in numbers if name.family is PASSED]
        self._changing = self._always_passed
        self._variants: dict[Hashable, Variant] = {}
        self._last: tuple[Sequence[Any] | None, tuple[Variant, dict[str, Any]]]
        self._last = None, (self._first, {})

    def variant(self, numbers: Sequence[Any]) -> tuple[Variant, dict[str, Any]]:
        """The variant that serves these numbers, and those that it takes at launch."""
        first = self._first.numbers
        if numbers == first and not self._always_passed:
            return self._first, {}
        if numbers == (last := self._last)[0]:
            return last[1]
        self._changing = changing = [
            slot for slot in self._used if numbers[slot] != first[slot] or slot in self._changing
        ]
        passed = {PASSED[slot].text: numbers[slot] for slot in changing}
        dtypes = {name: _scalar_dtype(number) for name, number in passed.items()}
        key = tuple(dtypes.items())
        variant = self._variants.get(key) or self._variants.setdefault(
            key, Variant(self, first, dtypes)
        )
        self._last = numbers, (variant, passed)
        return variant, passed

    def reworded(self, message: str) -> str:
        """The daemon's message, with the user's line in place of one in the traced text."""
        found = _PLACE.fullmatch(message)
        if not found or not self._places:
            return message
        before = len(self.texts[0].lines) if found[1] == "score_mod" else 0
        return f"{self._places[min(before + int(found[2]), len(self._places)) - 1]}: {found[3]}"

    def forget(self) -> None:
        """So that another function with the same text is told of its own lines."""
        for key in [key for key, program in list(_programs.items()) if program is self]:
            _programs.pop(key, None)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            _library.warn_user(self.reworded(message))


class Variant:
    def __init__(self, program: Program, numbers: Sequence[Any], scalars: dict[str, str]) -> None:
        self.program = program
        self.numbers = numbers
        self._scalars = scalars
        # Callers look here first, by a key that holds all that their Family depends on.
        self.kernels: dict[Hashable, Kernel] = {}
        self._started: dict[Hashable, Future[Kernel]] = {}

    def _spell(self, name: Name) -> str:
        if name.family is TENSORS:
            return self.program.names[name.slot]
        if not is_number(name):
            return name.text
        passed = PASSED[name.slot].text
        return passed if passed in self._scalars else literal(self.numbers[name.slot])

    def _request(self, family: Family, operands: Mapping[str, Any]) -> dict[str, Any]:
        tensors = {name: x for name, x in operands.items() if isinstance(x, torch.Tensor)}
        texts = [text.spelled(self._spell) for text in self.program.texts]
        return {
            **next((target_of(x.device) for x in tensors.values()), {}),
            "tensors": [describe(name, tensor) for name, tensor in tensors.items()],
            "scalars": [{"name": name, "dtype": dtype} for name, dtype in self._scalars.items()],
            **family(texts, self.program.names),
        }

    def start(self, key: Hashable, family: Family, operands: Mapping[str, Any]) -> None:
        """Compiles ahead. Its warnings would repeat those of the kernel compiled beside it."""
        if key not in self.kernels and key not in self._started:
            job = compiler_for(self._request(family, operands), lambda _: None)
            self._started[key] = _background.submit(job)

    def prepare_tuning(self, family: Family, operands: Mapping[str, Any]) -> None:
        prepare_tuning(self._request(family, operands))

    def compile(
        self, key: Hashable, family: Family, operands: Mapping[str, Any], tune: bool = False
    ) -> Kernel:
        future = self._started.pop(key, None)
        if future and not wait([future], _library.PATIENCE).done:
            _library.say_still_compiling()
        if future and not future.exception():
            kernel = future.result()
        else:
            try:
                kernel = compiler_for(self._request(family, operands), self.program.warn_once)()
            except Error as error:
                if not self.kernels:
                    self.program.forget()
                raise Error(self.program.reworded(str(error)), error.code) from None
        if len(self.kernels) >= _MOST_REMEMBERED:
            self.kernels.clear()
        kernel._tune = tune
        self.kernels[key] = kernel
        return kernel


_programs: dict[Hashable, Program] = {}


def program_of(traced: Traced) -> Program:
    key = (traced.texts, *[(tensor.dtype, tensor.ndim) for tensor in traced.tensors])
    program = _programs.get(key)
    if program is None:
        if len(_programs) >= _MOST_REMEMBERED:
            _programs.clear()
        program = _programs[key] = Program(traced)
    return program

"""Tells `torch.utils.flop_counter` about our ops, once someone imports it.

Importing it here would load Triton with every program.
"""

import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

_COUNTER = "torch.utils.flop_counter"
_formulas: dict[Any, Callable[..., int]] = {}


def _hand_over(counter: ModuleType) -> None:
    while _formulas:
        op, formula = _formulas.popitem()
        counter.register_flop_formula(op)(lambda *args, count=formula, **_: count(*args))


def register(op: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the op's arguments, with each tensor as its shape."""
    _formulas[op.overloadpacket] = formula
    if counter := sys.modules.get(_COUNTER):
        _hand_over(counter)


class _AfterImport(importlib.abc.MetaPathFinder):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec: Any = name == _COUNTER and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        execute = spec.loader.exec_module

        def execute_and_hand_over(module: ModuleType) -> None:
            execute(module)
            _hand_over(module)

        spec.loader.exec_module = execute_and_hand_over
        return spec


sys.meta_path.insert(0, _AfterImport())

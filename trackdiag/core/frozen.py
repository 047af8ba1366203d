"""What a frozen dataclass needs in order to hold arrays."""

from __future__ import annotations

from typing import Any

import numpy as np


def frozen_array(values: Any, dtype: Any) -> np.ndarray:
    array = np.array(values, dtype=dtype).reshape(-1)
    array.flags.writeable = False
    return array


class ComparedByValue:
    """Equality for dataclasses that hold arrays or NaN, which the generated `__eq__` gets wrong."""

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        ignored = {own.name for own in getattr(self, "__dataclass_fields__", {}).values() if not own.compare}
        return all(_same(value, vars(other)[name]) for name, value in vars(self).items() if name not in ignored)


def _same(a: Any, b: Any) -> bool:
    if a is None or b is None:
        return a is b
    return np.array_equal(a, b, equal_nan=True) if isinstance(a, np.ndarray | float) else a == b

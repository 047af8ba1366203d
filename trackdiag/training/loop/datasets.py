"""Reads what `task.data` builds: tensors, numpy arrays, DataFrames, dicts, Datasets or iterables of batches."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset, StackDataset, TensorDataset, default_collate

from trackdiag.core.notices import InputError

TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_ARRAYS = (Tensor, np.ndarray, pd.DataFrame, pd.Series, pd.api.extensions.ExtensionArray)
_FORMS = (
    "task.data must build a Dataset, a DataLoader, a dict of arrays, or a pair of tensors, arrays or DataFrames, or a "
    "(train, val) tuple of those"
)


@dataclass(frozen=True)
class Data:
    """A training set and a validation set, or None. Each is a Dataset or an iterable of batches.

    Attributes:
        columns: The names of the input's columns, if it was a DataFrame.
        is_from_arrays: Whether numpy or pandas held it.
    """

    train: Any
    val: Any
    columns: list[str] | None = None
    is_from_arrays: bool = False


def read(data: Any, model: nn.Module) -> Data:
    sets: Any
    if isinstance(data, Mapping) and "train" in data:
        sets = data["train"], data.get("val", data.get("validation"))
    elif isinstance(data, tuple) and len(data) == 2 and (not _is_a_pair(data) or _are_two_tables(*data)):
        sets = data
    else:
        sets = data, None
    sets = [_split_off_the_target(part) if isinstance(part, pd.DataFrame) else part for part in sets]
    first = sets[0][0] if _is_a_pair(sets[0]) else None
    columns = list(first.columns) if isinstance(first, pd.DataFrame) else None
    classes = _classes([part[1] for part in sets if _is_a_pair(part)])
    train, val = (
        _from_a_pair(part[0], part[1], columns, classes, model) if _is_a_pair(part) else _from_another_form(part)
        for part in sets
    )
    if train is None:
        raise InputError(f"{_FORMS}, not NoneType")
    if is_indexed(train) and not len(train):
        raise InputError("task.data built an empty training set")
    is_from_arrays = _is_a_pair(sets[0]) and not all(isinstance(part, Tensor) for part in sets[0])
    return Data(train, val, columns and [str(name) for name in columns], is_from_arrays)


def is_indexed(data: Any) -> bool:
    return isinstance(data, Dataset) and not isinstance(data, IterableDataset)


def all_targets(data: Any) -> Tensor | None:
    """None unless they are in memory as one tensor."""
    if isinstance(data, TensorDataset):
        return data.tensors[-1]
    own: Any = data.datasets if isinstance(data, StackDataset) else ()
    return next((own[key] for key in TARGET_KEYS if key in own and isinstance(own[key], Tensor)), None)


def take(data: Any, indices: list[int]) -> Any:
    """The batch of those examples."""
    if isinstance(data, TensorDataset | StackDataset) and all(isinstance(part, Tensor) for part in _parts(data)):
        return data[indices]
    examples = [data[i] for i in indices]
    try:
        return default_collate([_with_tensors(e) if isinstance(e, Mapping) else e for e in examples])
    except RuntimeError as error:
        raise InputError(
            f"the examples of task.data cannot be stacked into a batch ({error}). Pad them to one size, or build a "
            "DataLoader with a collate_fn"
        ) from None


def _parts(data: Any) -> Iterable[Any]:
    parts = data.tensors if isinstance(data, TensorDataset) else data.datasets
    return parts.values() if isinstance(parts, dict) else parts


def _is_a_pair(data: Any) -> bool:
    return isinstance(data, tuple | list) and len(data) == 2 and all(isinstance(part, _ARRAYS) for part in data)


def _are_two_tables(first: Any, second: Any) -> bool:
    """Each with its own target, as opposed to the inputs and the targets."""
    return all(isinstance(part, pd.DataFrame) and set(TARGET_KEYS) & set(part.columns) for part in (first, second))


def _split_off_the_target(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    if (key := next((key for key in TARGET_KEYS if key in table.columns), None)) is None:
        raise InputError(
            "task.data built a DataFrame with no column named target, label or y. Return the inputs and the target "
            "apart, as in (table.drop(columns='price'), table['price'])"
        )
    return table.drop(columns=key), table[key]


def _classes(targets: list[Any]) -> pd.Index | None:
    """The sorted class names, if the targets are text."""
    if all(isinstance(part, Tensor) or np.asarray(part).dtype.kind not in "OUS" for part in targets):
        return None
    values = pd.Series(np.concatenate([np.asarray(part, object).ravel() for part in targets])).infer_objects()
    if values.isna().any():
        raise InputError("the target of task.data has a missing value. Drop those rows")
    return None if pd.api.types.is_numeric_dtype(values) else pd.Index(sorted(values.unique(), key=str))


def _from_a_pair(inputs: Any, targets: Any, columns: Any, classes: pd.Index | None, model: nn.Module) -> TensorDataset:
    if len(inputs) != len(targets):
        raise InputError(f"task.data has {len(inputs)} inputs but {len(targets)} targets")
    if isinstance(inputs, pd.DataFrame) and columns is not None:
        if len(set(map(str, columns))) < len(columns) or set(inputs.columns) != set(columns):
            raise InputError("the DataFrames of task.data must have the same columns, each with a name of its own")
        inputs = inputs[columns]  # the validation set's may be in another order
    x = _tensor(inputs.to_frame() if isinstance(inputs, pd.Series) else inputs, "input")
    if not (isinstance(inputs, Tensor) or x.is_floating_point()) and _wants_floats(model, inputs):
        x = x.double()
    if classes is not None:
        targets = classes.get_indexer(np.asarray(targets, object).ravel())
    return TensorDataset(x, _tensor(targets, "target"))


def _wants_floats(model: nn.Module, inputs: Any) -> bool:
    """Whole numbers may be token ids. In an array they may also go into code that we cannot see, such as one_hot."""
    if any(isinstance(module, nn.Embedding | nn.EmbeddingBag) for module in model.modules()):
        return False
    is_plain = all(type(module).__module__.startswith("torch.") for module in model.modules())
    return is_plain or not isinstance(inputs, np.ndarray)


def _tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values
    if not isinstance(values, np.ndarray) or values.dtype.kind == "O":
        values = _numbers(pd.DataFrame(values).infer_objects(), what).reshape(values.shape)
    if values.dtype.kind not in "biufc":
        raise InputError(f"the {what} of task.data holds {values.dtype.name} values, and a model needs numbers")
    return torch.as_tensor(np.require(values, requirements=["C", "W"]))


def _numbers(table: pd.DataFrame, what: str) -> np.ndarray:
    table = table.apply(lambda column: column.astype(object).infer_objects() if column.dtype == "category" else column)
    for name, column in table.items():
        where = f"the {what} of task.data" + f" has a column {name!r} that" * (table.shape[1] > 1)
        if not pd.api.types.is_numeric_dtype(column):
            raise InputError(f"{where} does not hold numbers. Encode it, as pandas.get_dummies does, or use task=csv")
        if column.isna().any():
            raise InputError(f"{where} lacks {column.isna().sum()} of its values. Fill them in, or use task=csv")
    return table.to_numpy(np.float64 if any(map(pd.api.types.is_float_dtype, table.dtypes)) else np.int64)


def _from_another_form(data: Any) -> Any:
    if data is None or is_indexed(data):
        return data
    if isinstance(data, Mapping):
        columns = {
            key: _tensor(v, repr(key)) if isinstance(v, _ARRAYS) else v for key, v in _with_tensors(data).items()
        }
        sizes = {len(v) if isinstance(v, Tensor) and v.ndim else None for v in columns.values()}
        if len(sizes) != 1 or None in sizes:
            raise InputError(
                f"task.data built a dict with the keys {', '.join(map(str, data))}. It must have the key train, or "
                "hold arrays of numbers that are all of one length"
            )
        return StackDataset(**{str(key): column for key, column in columns.items()})  # type: ignore[arg-type]
    if isinstance(data, (str, *_ARRAYS)) or not isinstance(data, Iterable):
        raise InputError(f"{_FORMS}, not {type(data).__name__}")
    own: Any = data
    if hasattr(own, "__getitem__") and hasattr(own, "__len__") and not isinstance(own, Dataset):
        if isinstance(own, tuple | list) and len(own) > 2 and all(isinstance(part, _ARRAYS) for part in own):
            raise InputError(f"{_FORMS}, not {len(own)} arrays. Group them as ((x_train, y_train), (x_val, y_val))")
        if len(own) and _is_an_example(own[0]):
            return torch.utils.data.Subset(own, range(len(own)))
    return data


def _is_an_example(item: Any) -> bool:
    """A dict is a batch if its arrays share their first dimension, and one of them has another."""
    if not isinstance(item, Mapping):
        return False
    shapes = [value.shape for value in _with_tensors(item).values() if isinstance(value, Tensor | np.ndarray)]
    return len({shape[:1] for shape in shapes}) > 1 or all(len(shape) < 2 for shape in shapes)


def _with_tensors(item: Mapping[Any, Any]) -> dict[Any, Any]:
    """A tokenizer gives lists, which torch would collate by position and not by example."""

    def converted(value: Any) -> Any:
        try:
            return torch.as_tensor(value) if isinstance(value, list | int | float) else value
        except (ValueError, TypeError, RuntimeError):  # text, or rows of unequal length
            return value

    return {key: converted(value) for key, value in item.items()}

"""Reads a table from a text file with pandas, and refuses one that would be misread."""

from __future__ import annotations

import csv
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from trackdiag.core.notices import InputError, near

MOST_BYTES = 1 << 30
_MOST_NAMED = 12
# A number with something in it that pandas does not read: 1,5 or 1 234 or $5 or 12% or (5) or 5 kg.
_LIKE_A_NUMBER = r"[^\w]{0,3}\d[\d.,'’\s]*[^\w]{0,2}(?: [^\W\d]{1,3})?"  # noqa: RUF001
_DATE = r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}.*"


def read_table(path: Path, target: str, read: Mapping[str, Any]) -> pd.DataFrame:
    """The rows that are not blank, indexed by their place under the header, from 1. Names and text are trimmed."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over 1 GiB, which is the most that task=csv reads into memory")
        table = _parsed(path, {"encoding": "utf-8-sig", "skipinitialspace": True, **read})
    except OSError as error:
        raise InputError(f"task.path={path} cannot be read: {error.strerror or error}") from None
    except UnicodeError:
        raise InputError(
            f"{path} is not {read.get('encoding', 'UTF-8')} text. Save it as CSV in UTF-8, or name its encoding, as in "
            "+task.read.encoding=cp1252 or utf-16"
        ) from None
    except (ValueError, TypeError, LookupError, csv.Error, pd.errors.ParserWarning) as error:
        raise InputError(
            f"{path} cannot be read as a table: {str(error).strip()}. If there are lines above its header, skip them "
            "with +task.read.skiprows=N. To name its separator, use \"+task.read.sep=';'\""
        ) from None
    names = [" ".join(str(name).split()) for name in table.columns]
    table.columns = [target if target not in names and own.lower() == target.lower() else own for own in names]
    table.index = pd.RangeIndex(1, len(table) + 1)
    if target not in table.columns:
        listed = ", ".join(map(repr, table.columns[:_MOST_NAMED])) + ", ..." * (table.shape[1] > _MOST_NAMED)
        nearest = f" The nearest is {near(target, list(table.columns))}." * (table.shape[1] > _MOST_NAMED)
        raise InputError(
            f"{path} has no column {target!r}. Its columns are {listed}.{nearest} If that is not its header, skip the "
            "lines above the header with +task.read.skiprows=N"
        )
    if table.columns.has_duplicates:
        raise InputError(f"{path} has two columns named {table.columns[table.columns.duplicated()][0]!r}")
    return table.apply(_trimmed).dropna(how="all")


def _parsed(path: Path, options: dict[str, Any]) -> pd.DataFrame:
    # With sep=None pandas finds the separator itself. By default it would take a row's surplus field for an index.
    defaults = {"sep": None, "engine": "python", "index_col": False} if "delimiter" not in options else {}
    with warnings.catch_warnings():
        warnings.simplefilter("error", pd.errors.ParserWarning)
        return pd.read_csv(path, **defaults | options)


def _trimmed(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column
    text = column.astype("string").str.split().str.join(" ").astype("string").replace("", pd.NA)
    numbers = pd.to_numeric(text, errors="coerce")
    return numbers.astype(float) if numbers.count() == text.count() else text


def refuse_misread_numbers(table: pd.DataFrame, path: Path, categorical: Collection[str]) -> None:
    """pandas reads a column of numbers as text if one cell is not a plain number, and each would become a category."""
    for name, column in table.items():
        if name in categorical:
            continue
        if pd.api.types.is_numeric_dtype(column):
            odd = column[column.astype(float).abs() == float("inf")]
        else:
            text = column.dropna()
            is_plain = pd.to_numeric(text, errors="coerce").notna()
            is_alike = text.str.fullmatch(_LIKE_A_NUMBER) & ~text.str.fullmatch(_DATE)
            odd = text[~is_plain] if (is_plain | is_alike).mean() > 0.5 else text[:0]
        if len(odd):
            raise InputError(
                f"in {path}, the column {name!r} holds numbers, but row {odd.index[0]} under the header has "
                f"{str(odd.iloc[0])[:40]!r}. Correct it, or say how to read it: \"+task.read.decimal=','\", "
                f"\"+task.read.thousands=','\", \"+task.read.na_values=['?']\", or name the column in "
                "task.categorical or task.drop"
            )

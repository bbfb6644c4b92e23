"""Encodes a pandas or polars frame as numbers, one column at a time, so that an error can name its column."""

import re
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from pandas.api.types import is_scalar
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder
from skrub import Cleaner, StringEncoder, TableVectorizer

TEXT_COMPONENTS = 10  # embedding size of a high-cardinality text column
_INTEGRAL_DECIMAL = re.compile(r"(-?\d+)\.0+")


def is_frame(X: Any) -> bool:
    return nw.dependencies.is_pandas_dataframe(X) or nw.dependencies.is_polars_dataframe(X)


def _iter_columns(X: Any) -> Iterator[tuple[Any, Any]]:
    return X.items() if hasattr(X, "iloc") else ((column.name, column) for column in X)


def _to_series(column: Any) -> Any:
    """Return a narwhals series. An object column of only numbers, dates or durations gets that dtype; None is null."""
    if hasattr(column, "iloc"):
        column = (column.sparse.to_dense() if isinstance(column.dtype, pd.SparseDtype) else column).infer_objects()
    return nw.from_native(column.rename("column"), series_only=True)


def _format_category(value: Any) -> Any:
    """Return the same text for 5, 5.0 and "5.0": one blank cell makes pandas read a column of integers as floats."""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    if isinstance(value, str):
        return match[1] if (match := _INTEGRAL_DECIMAL.fullmatch(value)) else value
    return str(value) if isinstance(value, int | float | np.number | np.bool_) else value


def _to_canonical_frame(series: Any) -> pd.DataFrame:
    """Return a one-column pandas frame that does not depend on the source library or numeric dtype."""
    cells = zip(series.to_list(), series.is_null().to_list(), strict=True)
    values = [None if is_null or pd.isna(value) else _format_category(value) for value, is_null in cells]
    is_categorical = series.dtype in (nw.Categorical, nw.Enum)
    return pd.DataFrame({"column": pd.Series(values, dtype="category" if is_categorical else None)})


def _to_float64(series: Any) -> np.ndarray:  # -> [rows, 1]
    """Convert to float64, which preserves small differences in large values such as timestamps."""
    if series.dtype == nw.Duration:
        return (series.to_numpy() / np.timedelta64(1, "s"))[:, None]
    return np.where(series.is_null().to_numpy(), np.nan, series.to_numpy()).astype(np.float64)[:, None]


@contextmanager
def _name_column_in_errors(name: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"column {name!r} cannot be used: {error}") from error


def _require_scalars(series: Any) -> None:
    values = series.to_numpy()
    if values.ndim > 1 or values.dtype.kind == "c" or (values.dtype.kind == "O" and not all(map(is_scalar, values))):
        raise TypeError("its values must be real numbers, booleans, dates, durations or text")


def _create_vectorizer(use_one_hot: bool) -> Any:
    if use_one_hot:
        one_hot = OneHotEncoder(drop="if_binary", handle_unknown="infrequent_if_exist", sparse_output=False)
        encoders = one_hot, StringEncoder(TEXT_COMPONENTS, random_state=0)
    else:
        encoders = (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=np.nan),) * 2
    return TableVectorizer(low_cardinality=encoders[0], high_cardinality=encoders[1], drop_null_fraction=None)


class FrameEncoder:
    """Passes numeric columns through and encodes the rest with skrub. A null becomes NaN or its own category."""

    # Pickles without these attributes hold vectorizers that were fitted on the columns as given.
    is_canonical = False
    empty_columns: Container[int] = ()

    def __init__(self, X: Any, use_one_hot: bool) -> None:
        self.is_canonical = True
        self.vectorizers: list[Any] = []  # None for a numeric column
        empty_columns = []
        for index, (name, column) in enumerate(_iter_columns(X)):
            with _name_column_in_errors(name):
                series, vectorizer = _to_series(column), None
                _require_scalars(series)
                if series.is_null().all():
                    empty_columns.append(index)
                elif not (series.dtype.is_numeric() or series.dtype in (nw.Boolean, nw.Duration)):
                    vectorizer = _create_vectorizer(use_one_hot).fit(_to_canonical_frame(series))
                self.vectorizers.append(vectorizer)
        self.empty_columns = frozenset(empty_columns)

    def _encode_column(self, column: Any, index: int) -> np.ndarray:
        series, vectorizer = _to_series(column), self.vectorizers[index]
        _require_scalars(series)
        if index in self.empty_columns:  # the context has no value to compare with
            return np.full((len(series), 1), np.nan)
        if vectorizer is None:
            values = _to_float64(series)
        else:
            frame = _to_canonical_frame(series) if self.is_canonical else series.to_frame().to_native()
            values = vectorizer.transform(frame).to_numpy().astype(np.float64)
            was_parsed = vectorizer.column_to_kind_["column"] in ("numeric", "datetime")
            if was_parsed and (unparsed := np.isnan(values[:, 0]) & ~_find_nulls(series)).any():
                raise ValueError(f"{series[int(unparsed.argmax())]!r} cannot be parsed as the type seen in fit")
        if np.isinf(values).any():
            raise ValueError(f"row {np.isinf(values).any(1).argmax()} is infinite")
        return values

    def transform(self, X: Any) -> np.ndarray:
        encoded = []
        for index, (name, column) in enumerate(_iter_columns(X)):
            with _name_column_in_errors(name):
                encoded.append(self._encode_column(column, index))
        return np.hstack(encoded)


def _find_nulls(series: Any) -> np.ndarray:
    """Return the mask of values that skrub treats as null, including strings such as `N/A`."""
    cleaned = Cleaner(drop_null_fraction=None).fit_transform(series.to_frame().to_native())
    return nw.from_native(cleaned)["column"].is_null().to_numpy()

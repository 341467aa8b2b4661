"""Detections as a pandas table."""

from collections.abc import Sequence

import numpy as np
from pandas import DataFrame, Series


def detection_frame(rows: np.ndarray, columns: Sequence[str], names: Sequence[str]) -> DataFrame:
    """(n, 6) `rows` and then each one's class name, under seven `columns`. An empty table has the same types."""
    classes = rows[:, 5].astype(np.int64)
    values = [*rows[:, :5].astype(np.float64).T, classes, Series([names[index] for index in classes], dtype=str)]
    return DataFrame(dict(zip(columns, values, strict=True)))

"""The type of numpy arrays, whose docstrings give their shapes and element types."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]

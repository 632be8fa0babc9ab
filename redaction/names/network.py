"""The network that both models use: embeddings of a window of tokens, one hidden layer, one score."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = Mapping[str, Array]
BLOCK = 16
"""Rows that are multiplied at once. With more, BLAS would start threads, which spin on every core."""


def load_weights(language: str) -> Weights:
    with np.load(Path(__file__).with_name(f"{language}.npz")) as file:
        return dict(file)


class Network:
    """Its weights are whole numbers, so sums are exact and every replica masks a text alike."""

    def __init__(self, weights: Weights) -> None:
        self.embeddings = weights["embeddings"].astype(np.float32)
        self._hidden = weights["hidden"].astype(np.float32)
        self._floor = -weights["bias"].astype(np.float32)
        self._output = weights["output"].astype(np.float64)
        # max(x + bias, 0) is max(x, -bias) + bias, and that last term is the same for every row.
        self._from_bias = -float(self._floor @ self._output)
        self._scale, self._offset = weights["scaling"].tolist()

    def scores(self, vectors: Array, windows: Array) -> Array:
        """The log-odds that the token in the middle of each window of `vectors` is part of a name."""
        count = len(windows)
        if count > BLOCK:
            windows = np.concatenate([windows, windows[: -count % BLOCK]])
        rows: Array = vectors.take(windows, axis=0).reshape(-1, min(count, BLOCK), len(self._hidden))
        hidden = rows @ self._hidden
        np.maximum(hidden, self._floor, out=hidden)
        total: Array = (hidden @ self._output).reshape(-1)[:count] + self._from_bias
        return total * float(self._scale) + float(self._offset)

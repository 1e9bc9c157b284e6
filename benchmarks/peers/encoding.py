"""Columns of ids as tensors in memory. The peers are never timed on this."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from shapes import BATCH


class EncodedRows(NamedTuple):
    """`ids` is `(rows, fields)`, and `sizes` has each field's number of ids."""

    ids: torch.Tensor
    labels: torch.Tensor
    sizes: list[int]

    def iterate_batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One shuffled pass."""
        for rows in torch.randperm(len(self.labels)).split(BATCH):
            yield self.ids[rows], self.labels[rows]

    def take_batches(self, steps: int) -> "EncodedRows":
        return EncodedRows(self.ids[: steps * BATCH], self.labels[: steps * BATCH], self.sizes)


def encode_files(files: list[Path], min_count: int) -> list[EncodedRows]:
    """The first file gives the vocabulary. Rarer values, and missing ones, share the id 0."""
    frames = [pd.read_csv(file, engine="pyarrow") for file in files]
    labels = [torch.tensor(frame.pop("label").to_numpy(np.float32)) for frame in frames]
    vocabularies = {
        name: column.value_counts().loc[lambda count: count >= min_count].index for name, column in frames[0].items()
    }
    ids = [
        np.stack([1 + values.get_indexer(frame[name]) for name, values in vocabularies.items()], 1) for frame in frames
    ]
    sizes = [1 + len(values) for values in vocabularies.values()]
    return [
        EncodedRows(torch.from_numpy(part), part_labels, sizes) for part, part_labels in zip(ids, labels, strict=True)
    ]

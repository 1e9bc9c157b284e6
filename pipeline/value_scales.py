"""Max-abs scaling of libFM and libFFM values, to a range in which the default learning rates are stable.

Training sees each id's values divided by its scale. The scale is then folded into the id's embedding, so the
exported model takes the raw values, and computes its standard formula.
"""

import numpy as np

from fmzoo.core.schema import FeatureSchema
from fmzoo.models import FieldModel
from fmzoo.models.training.dataset import ShardedDataset
from fmzoo.models.training.rows import Rows

MIN_UNSCALED, MAX_UNSCALED = 2.0**-6, 4.0  # An id whose maximum magnitude lies between these keeps its values.
MAX_EXPONENT = 120  # So that a folded weight stays within float32.


class ValueScales:
    """A scale for each embedding row. It is a power of two, so that scaling and folding are exact.

    Args:
        schema: Only its sparse fields are scaled.
        train: The split in which each id's maximum magnitude is measured.
        vocabulary_size: The number of embedding rows.

    Attributes:
        scales: `(vocabulary_size,)`, which is 1 for all but the ids of sparse columns.
    """

    def __init__(self, schema: FeatureSchema, train: ShardedDataset, vocabulary_size: int) -> None:
        fields = schema.select_fields("sparse")
        max_magnitudes = np.zeros(vocabulary_size, np.float32)
        self._field_indices = np.full(vocabulary_size, -1, np.int32)
        for batch in train.iterate_shuffle_buffers() if fields else ():
            for field in fields:
                indices, values = (array[:, schema.get_field_slice(field)] for array in (batch.indices, batch.values))
                indices, values = indices[values != 0], values[values != 0]
                np.maximum.at(max_magnitudes, indices, np.abs(values))
                self._field_indices[indices] = field.index
        if max_magnitudes.max() > MAX_UNSCALED:  # A new id may have values of any size.
            for field in fields:
                max_magnitudes[field.oov_index] = max_magnitudes.max()
                self._field_indices[field.oov_index] = field.index
        is_scaled = (max_magnitudes > MAX_UNSCALED) | ((max_magnitudes > 0) & (max_magnitudes < MIN_UNSCALED))
        exponents = np.frexp(max_magnitudes)[1].clip(-MAX_EXPONENT, MAX_EXPONENT)
        self.scales = np.where(is_scaled, np.ldexp(np.float32(1), exponents), np.float32(1))

    @property
    def is_identity(self) -> bool:
        """Whether every scale is 1."""
        return bool((self.scales == 1).all())

    def divide_values(self, batch: Rows) -> Rows:
        """Returns `batch` with each value divided by its id's scale."""
        return batch._replace(values=batch.values / self.scales[batch.indices])

    def fold_into(self, model: FieldModel) -> None:
        """Divides the embeddings of `model`, which was trained on scaled values, so that it takes the raw values."""
        if self.is_identity:
            return
        # The rows of any target statistics follow the vocabulary's.
        scales = np.pad(self.scales, (0, max(model.embedding.rows - len(self.scales), 0)), constant_values=1)
        if remapper := model.index_remapper:  # Each copy of a field has a separate block of the embedding table.
            category_codes = remapper.levels.numpy()
            scales = np.ones(model.embedding.rows, np.float32)
            for field_index, start in zip(remapper.copies, remapper.block_offsets, strict=False):
                indices = np.flatnonzero((self._field_indices == field_index) & (category_codes >= 0))
                scales[start + category_codes[indices]] = self.scales[indices]
        model.embedding.table.assign(model.embedding.table.numpy() / scales[:, None])

"""The Keras model that boosting produces."""

from collections.abc import Sequence
from typing import Any

import keras

from fmzoo.core.layout import FieldLayout, Widths
from fmzoo.models.base import FieldModel
from fmzoo.models.layers import CopyFields, PairProducts
from fmzoo.models.layers.shapes import Tensor


@keras.saving.register_keras_serializable(package="fmzoo")
class GBFM(FieldModel):
    """Gradient boosting factorization machine (Cheng et al., 2014).

    `logit = w0 + sum(w_i * x_i) + sum(<U_t[p_t], V_t[q_t]>)`, where each term t has a selected pair of fields
    (p_t, q_t) and two separate embedding tables U_t and V_t.

    `fmzoo.models.gbfm.boosting.fit_gbfm` selects the pairs and returns this model, fitted.

    Args:
        rows: The size of the index range that all fields share.
        fields: Each field's width, as in `FieldEmbedding`.
        sizes: Each field's number of categories, which are the indices that it uses.
        pairs: The two field indices of each term. A pair may have several terms.
        **kwargs: The other arguments of `FieldModel`.

    Attributes:
        pair_outputs: For each term, the indices of its two fields among the outputs of `embedding`.
    """

    def __init__(
        self,
        *,
        rows: int,
        fields: Widths,
        sizes: Sequence[int],
        pairs: Sequence[Sequence[int]],
        **kwargs: Any,
    ) -> None:
        # Each member of a pair gets a copy of its field, and a field in no pair gets one for its linear weights.
        members = [field for pair in pairs for field in pair]
        source_fields = members + [field for field in range(len(fields)) if field not in members]
        layout = FieldLayout(fields)
        order = sorted(range(len(source_fields)), key=lambda index: layout.is_list(source_fields[index]))  # Lists last.
        pair_outputs = [(order.index(index), order.index(index + 1)) for index in range(0, len(members), 2)]
        copies = [source_fields[index] for index in order]
        index_remapper = CopyFields(rows, widths=fields, sizes=sizes, copies=copies, name="copies")
        super().__init__(rows=rows, fields=fields, index_remapper=index_remapper, pair_outputs=pair_outputs, **kwargs)
        del self._constructor_arguments["pair_outputs"]
        self._constructor_arguments |= {"sizes": list(sizes), "pairs": [list(pair) for pair in pairs]}
        self.pair_outputs = tuple(pair_outputs)

    @staticmethod
    def terms(weights: Tensor, vectors: Tensor, pair_outputs: Sequence[Sequence[int]] = ()) -> list[Tensor]:
        return [weights, PairProducts(pair_outputs)(vectors)] if pair_outputs else [weights]

    @property
    def index_remapper(self) -> CopyFields:
        """The layer that maps input indices to the table rows of each copy of their field."""
        return self.get_layer("copies")

"""FuxiCTR's wheel holds the layers and the training loop but not these models, so they are assembled here."""

from collections.abc import Callable
from typing import Any

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers
from fuxictr.pytorch.models import BaseModel
from model_zoo.LongCTR.FinalMLP.FinalMLP import FeatureSelection, InteractionAggregation
from shapes import DEPTH, DIM, FFM_DIM, GATE_UNITS, HEADS, HIDDEN, MAPS

Batch = dict[str, torch.Tensor]


class Model(BaseModel):
    """Takes `BaseModel`'s settings. By default no regularization, which saves a pass over the table at each step."""

    def __init__(
        self, name: str, sizes: list[int], dim: int = DIM, dropout: float = 0, model_root: str = ".", **settings: Any
    ) -> None:
        features = FeatureMap("clicks", ".")
        features.num_fields, features.labels = len(sizes), ["label"]
        for field, size in enumerate(sizes):
            features.features[f"f{field}"] = {"type": "categorical", "source": "", "vocab_size": size}
        super().__init__(features, verbose=0, model_root=model_root, metrics=["AUC"], **settings)
        row_length, parts, self.score = _build_layers(name, features, dim, dropout)
        self.embedding = layers.FeatureEmbedding(features, row_length) if row_length else lambda inputs: None
        self.parts = torch.nn.ModuleList(parts)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self._max_gradient_norm = 10.0  # As `fit` sets it.

    def forward(self, batch: Batch) -> Batch:
        inputs = self.get_inputs(batch)
        return {"y_pred": self.output_activation(self.score(inputs, self.embedding(inputs)))}


def _build_layers(
    model: str, features: FeatureMap, dim: int, dropout: float
) -> tuple[int, list[torch.nn.Module], Callable]:
    """The length of a table row, the model's layers, and its score as a function of the inputs and their vectors."""
    fields = features.num_fields
    linear, width = layers.LogisticRegression(features), fields * dim

    def build_mlp(outputs: int | None = 1) -> torch.nn.Module:
        return layers.MLP_Block(width, HIDDEN, output_dim=outputs, dropout_rates=dropout, batch_norm=True)

    if model == "linear":
        return 0, [linear], lambda x, v: linear(x)
    if model == "ffm":
        p, q = torch.triu_indices(fields, fields, 1)

        def score(x: Batch, v: torch.Tensor) -> torch.Tensor:
            field_aware = v.view(-1, fields, fields, FFM_DIM)
            return linear(x) + (field_aware[:, p, q] * field_aware[:, q, p]).sum((1, 2))[:, None]

        return fields * FFM_DIM, [linear], score
    if model == "fwfm":
        products = layers.InnerProductInteraction(fields, "inner_product")
        strengths = torch.nn.Linear(products.interaction_units, 1)
        return dim, [linear, products, strengths], lambda x, v: linear(x) + strengths(products(v))
    if model == "xdeepfm":
        cin, deep = layers.CompressedInteractionNet(fields, [MAPS] * DEPTH), build_mlp()
        return dim, [linear, cin, deep], lambda x, v: linear(x) + cin(v) + deep(v.flatten(1))
    if model == "dcnv2":
        cross, deep = torch.nn.Sequential(layers.CrossNetV2(width, DEPTH), torch.nn.Linear(width, 1)), build_mlp()
        return dim, [cross, deep], lambda x, v: cross(v.flatten(1)) + deep(v.flatten(1))
    if model == "finalmlp":
        gates, streams = FeatureSelection(features, width, dim, [GATE_UNITS]), [build_mlp(None), build_mlp(None)]
        fusion = InteractionAggregation(HIDDEN[-1], HIDDEN[-1], num_heads=HEADS)

        def score(x: Batch, v: torch.Tensor) -> torch.Tensor:
            return fusion(*(stream(gated) for stream, gated in zip(streams, gates(x, v.flatten(1)), strict=True)))

        return dim, [gates, *streams, fusion], score
    fm, deep = layers.FactorizationMachine(features), build_mlp()
    return (dim, [fm], fm) if model == "fm" else (dim, [fm, deep], lambda x, v: fm(x, v) + deep(v.flatten(1)))

"""DIN and MMoE on FuxiCTR's layers and training step, without the FM term and the linear weights that ours have."""

from typing import Any

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch import layers
from fuxictr.pytorch.models import BaseModel, MultiTaskModel
from jobs import Measurements
from processes import time_call
from shapes import (
    ATTENTION_UNITS,
    BATCH,
    DIM,
    EXPERT_GATE_UNITS,
    EXPERTS,
    FIELDS,
    HISTORY_LENGTH,
    IDS_PER_FIELD,
    LABEL_COUNT,
    TOWER_UNITS,
    generate_batches,
    generate_histories,
)

from peers.fuxi import WARM_UP_STEPS
from peers.fuxi_models import Batch

LABELS = [f"label{index}" for index in range(LABEL_COUNT)]


class DIN(BaseModel):
    """Its attention has ReLU as ours has, which is faster than FuxiCTR's default, Dice."""

    def __init__(self, hidden: list[int]) -> None:
        features = _build_feature_map(LABELS[:1])
        features.features["history"] = {
            **features.features["f0"],
            "type": "sequence",
            "share_embedding": "f0",
            "max_len": HISTORY_LENGTH,
        }
        super().__init__(features, verbose=0, model_root=".", metrics=["AUC"])
        self.embedding = layers.FeatureEmbeddingDict(features, DIM)
        self.attention = layers.DIN_Attention(DIM, [ATTENTION_UNITS], use_softmax=True)
        self.network = layers.MLP_Block((FIELDS + 1) * DIM, hidden, output_dim=1, batch_norm=True)
        self.compile("adam", "binary_crossentropy", 1e-3)

    def forward(self, batch: Batch) -> Batch:
        vectors = self.embedding(inputs := self.get_inputs(batch))
        vectors["history"] = self.attention(vectors["f0"], vectors["history"], inputs["history"] != 0)
        return {"y_pred": self.output_activation(self.network(self.embedding.dict2tensor(vectors, flatten_emb=True)))}


class MMoE(MultiTaskModel):
    """Its gates share a hidden layer, as ours do."""

    def __init__(self, hidden: list[int]) -> None:
        features, tasks = _build_feature_map(LABELS), ["binary_classification"] * LABEL_COUNT
        super().__init__(features, task=tasks, num_tasks=LABEL_COUNT, verbose=0, model_root=".", metrics=["AUC"])

        def build_networks(count: int, *arguments: Any, **settings: Any) -> torch.nn.ModuleList:
            return torch.nn.ModuleList(layers.MLP_Block(*arguments, **settings, batch_norm=True) for _ in range(count))

        self.embedding = layers.FeatureEmbedding(features, DIM)
        self.experts = build_networks(EXPERTS, FIELDS * DIM, hidden)
        [self.gate] = build_networks(1, FIELDS * DIM, [EXPERT_GATE_UNITS], output_dim=LABEL_COUNT * EXPERTS)
        self.towers = build_networks(LABEL_COUNT, hidden[-1], [TOWER_UNITS], output_dim=1)
        self.compile("adam", ["binary_crossentropy"] * LABEL_COUNT, 1e-3)

    def forward(self, batch: Batch) -> Batch:
        vectors = self.embedding(self.get_inputs(batch), flatten_emb=True)
        gates = self.gate(vectors).view(-1, LABEL_COUNT, EXPERTS).softmax(2)
        mixtures = gates @ torch.stack([expert(vectors) for expert in self.experts], 1)
        return {f"{label}_pred": self.towers[index](mixtures[:, index]).sigmoid() for index, label in enumerate(LABELS)}


def time_steps(name: str, hidden: list[int], steps: int) -> Measurements:
    """Returns the rows a second of the model `name` on generated batches."""
    model = DIN(hidden) if name == "din" else MMoE(hidden)
    model.reset_parameters()
    model._max_gradient_norm = 10.0  # As `fit` sets it.
    ids, labels = map(torch.from_numpy, generate_batches(steps))
    columns = {f"f{field}": column for field, column in enumerate(ids.long().T.contiguous())}
    columns |= {label: labels.roll(shift) for shift, label in enumerate(model.feature_map.labels)}
    columns |= {"history": torch.from_numpy(generate_histories(steps)).long()} if name == "din" else {}

    def train(step_count: int) -> None:
        for start in range(0, step_count * BATCH, BATCH):
            model.train_step({key: values[start : start + BATCH] for key, values in columns.items()})

    train(WARM_UP_STEPS)
    return {"rows_per_second": len(labels) / time_call(train, steps)}


def _build_feature_map(labels: list[str]) -> FeatureMap:
    features = FeatureMap("clicks", ".")
    features.num_fields, features.labels = FIELDS, labels
    for field in range(FIELDS):
        features.features[f"f{field}"] = {"type": "categorical", "source": "", "vocab_size": IDS_PER_FIELD}
    return features

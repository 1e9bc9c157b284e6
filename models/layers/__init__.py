"""Embedding and feature-interaction layers, for any Keras back end."""

from fmzoo.models.layers.attention import TargetAttention
from fmzoo.models.layers.cin import CIN
from fmzoo.models.layers.cross import CrossNetwork
from fmzoo.models.layers.embedding import FieldEmbedding
from fmzoo.models.layers.experts import MixtureOfExperts
from fmzoo.models.layers.ffm import FFMLayer
from fmzoo.models.layers.fm import FMLayer
from fmzoo.models.layers.fusion import BilinearFusion
from fmzoo.models.layers.fwfm import FwFMLayer
from fmzoo.models.layers.gate import FieldGate
from fmzoo.models.layers.mf import MFLayer
from fmzoo.models.layers.mlp import MLP
from fmzoo.models.layers.pairs import CopyFields, PairProducts
from fmzoo.models.layers.recency import RecencyEncoder
from fmzoo.models.layers.score import Score
from fmzoo.models.layers.statistics import TargetStatistics

__all__ = [
    "CIN",
    "MLP",
    "BilinearFusion",
    "CopyFields",
    "CrossNetwork",
    "FFMLayer",
    "FMLayer",
    "FieldEmbedding",
    "FieldGate",
    "FwFMLayer",
    "MFLayer",
    "MixtureOfExperts",
    "PairProducts",
    "RecencyEncoder",
    "Score",
    "TargetAttention",
    "TargetStatistics",
]

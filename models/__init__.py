"""Factorization layers and models in Keras 3, for the TensorFlow, JAX and PyTorch back ends."""

from fmzoo.models.base import FieldModel
from fmzoo.models.builder import build_model
from fmzoo.models.custom import CustomModel
from fmzoo.models.dcnv2 import DCNv2
from fmzoo.models.deepfm import DeepFM
from fmzoo.models.din import DIN
from fmzoo.models.ffm import FFM
from fmzoo.models.finalmlp import FinalMLP
from fmzoo.models.fm import FM
from fmzoo.models.fwfm import FwFM
from fmzoo.models.gbfm.model import GBFM
from fmzoo.models.layers import (
    CIN,
    MLP,
    BilinearFusion,
    CrossNetwork,
    FFMLayer,
    FieldEmbedding,
    FieldGate,
    FMLayer,
    FwFMLayer,
    MFLayer,
    MixtureOfExperts,
    PairProducts,
    RecencyEncoder,
    Score,
    TargetAttention,
)
from fmzoo.models.linear import Linear
from fmzoo.models.mf import MF
from fmzoo.models.mmoe import MMoE
from fmzoo.models.ncf import NCF
from fmzoo.models.twotower import TwoTower
from fmzoo.models.xdeepfm import XDeepFM

__all__ = [
    "CIN",
    "DIN",
    "FFM",
    "FM",
    "GBFM",
    "MF",
    "MLP",
    "NCF",
    "BilinearFusion",
    "CrossNetwork",
    "CustomModel",
    "DCNv2",
    "DeepFM",
    "FFMLayer",
    "FMLayer",
    "FieldEmbedding",
    "FieldGate",
    "FieldModel",
    "FinalMLP",
    "FwFM",
    "FwFMLayer",
    "Linear",
    "MFLayer",
    "MMoE",
    "MixtureOfExperts",
    "PairProducts",
    "RecencyEncoder",
    "Score",
    "TargetAttention",
    "TwoTower",
    "XDeepFM",
    "build_model",
]

from .core.errors import Diverged, InputError
from .model import Model, load
from .pipeline.run import Run
from .tuning import TuningResult, tune
from .version_history import list_versions, rollback
from .workflows import compare, compile, interactions, train

__all__ = [
    "Diverged",
    "InputError",
    "Model",
    "Run",
    "TuningResult",
    "compare",
    "compile",
    "interactions",
    "list_versions",
    "load",
    "rollback",
    "train",
    "tune",
]

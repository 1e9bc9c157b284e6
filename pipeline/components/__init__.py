"""fmzoo's TFX components. They replace the standard ones that run Python for each row or lose data."""

from fmzoo.pipeline.components.evaluator import Evaluator
from fmzoo.pipeline.components.example_gen import ExampleGen
from fmzoo.pipeline.components.pusher import Pusher
from fmzoo.pipeline.components.reporter import Reporter
from fmzoo.pipeline.components.trainer import Trainer
from fmzoo.pipeline.components.transform import Transform

__all__ = ["Evaluator", "ExampleGen", "Pusher", "Reporter", "Trainer", "Transform"]

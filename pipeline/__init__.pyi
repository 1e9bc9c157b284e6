from .config import Config
from .factory import create_pipeline

__all__ = ["Config", "create_pipeline"]

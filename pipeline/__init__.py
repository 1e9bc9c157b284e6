"""The TFX pipeline: its configuration, its components and its runners."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that validating a configuration does not load TFX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

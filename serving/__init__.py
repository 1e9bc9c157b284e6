"""The SavedModel: its export, its loader, a server and a client."""

import lazy_loader

# The names in `__init__.pyi` are imported on first use, so that locating a version does not import TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

"""From a table of clicks, ratings or plays to a served recommender."""

from typing import Any

import lazy_loader

from fmzoo.extras import require_pipeline_extra

# The names in `__init__.pyi` are imported on first use, so that `fmzoo.models` works without the pipeline extra.
_import_attribute, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    with require_pipeline_extra():
        return _import_attribute(name)

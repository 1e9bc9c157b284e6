"""Makes full garbage collections rare, because each one traverses the frameworks' million objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# The young generations, whose cycles may hold a batch of rows, are still collected often.
GC_THRESHOLDS = (2000, 10, 200)


@contextmanager
def reduce_garbage_collection() -> Iterator[None]:
    """Applies `GC_THRESHOLDS` in its block."""
    original_thresholds = gc.get_threshold()
    gc.set_threshold(*GC_THRESHOLDS)
    try:
        yield
    finally:
        gc.set_threshold(*original_thresholds)

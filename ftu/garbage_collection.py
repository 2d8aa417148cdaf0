"""The garbage collector's settings for processes that ftu starts."""

import gc


def raise_collection_threshold() -> None:
    """At the default threshold, the million objects of `import torch` are scanned repeatedly."""
    gc.set_threshold(100_000)

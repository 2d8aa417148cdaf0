"""Loading from Hugging Face's local cache without contacting the hub."""

from collections.abc import Callable

import torch
from huggingface_hub import constants


def call_with_cached_weights[T](load: Callable[[], T]) -> T:
    """Call `load` with the hub offline, and only if that fails, again with the hub online.

    timm and smp offer no `local_files_only`, so they would revalidate cached files on every call.
    """
    random_state, was_offline = torch.get_rng_state(), constants.HF_HUB_OFFLINE
    constants.HF_HUB_OFFLINE = True
    try:
        return load()
    except Exception:
        if was_offline:
            raise
    finally:
        constants.HF_HUB_OFFLINE = was_offline
    torch.set_rng_state(random_state)  # so that a download does not change the initial weights
    return load()

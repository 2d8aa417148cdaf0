"""The colours of histological stains, as optical density in red, green and blue."""

import numpy as np
from numpy.typing import NDArray


def _create_unit_vector(*density: float) -> NDArray[np.float32]:
    vector = np.array(density, np.float32)
    return vector / np.linalg.norm(vector)


# The vectors in common use for colour deconvolution.
HAEMATOXYLIN = _create_unit_vector(0.65, 0.70, 0.29)
DAB = _create_unit_vector(0.27, 0.57, 0.78)
EOSIN = _create_unit_vector(0.07, 0.99, 0.11)
PAS = _create_unit_vector(0.18, 0.97, 0.15)

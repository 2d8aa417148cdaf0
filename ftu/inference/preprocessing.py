"""Resizing an image to a model's input: by its pixel size, or to a fixed square."""

import cv2
import numpy as np

from ftu.config import Model
from ftu.data.images.pixels import Image
from ftu.data.resampling import compute_resampled_shape, resize_array
from ftu.rle import Shape

_INTERPOLATIONS = {"area": cv2.INTER_AREA, "linear": cv2.INTER_LINEAR}


def compute_input_shape(shape: Shape, pixel_size: float, organ: str, model: Model) -> Shape:
    if model.input_size:
        return model.input_size, model.input_size
    return compute_resampled_shape(shape, pixel_size, model.get_pixel_size(organ))


def resize_input(image: Image, shape: Shape, model: Model) -> Image:
    if not model.input_size:
        return resize_array(image, shape)
    # OpenCV's own call, since an imported network has learned its artefacts.
    interpolation = _INTERPOLATIONS[model.interpolation]
    return np.asarray(cv2.resize(image, shape[::-1], interpolation=interpolation))

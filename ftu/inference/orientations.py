"""The flips and rotations of test-time augmentation."""

from typing import NamedTuple

from torch import Tensor

from ftu.config import Predict


class Orientation(NamedTuple):
    """An optional transposition, then a flip along `axes`."""

    is_transposed: bool
    axes: tuple[int, ...]

    def apply(self, image: Tensor) -> Tensor:
        return (image.transpose(0, 1) if self.is_transposed else image).flip(self.axes)

    def invert(self, image: Tensor) -> Tensor:
        image = image.flip(self.axes)
        return image.transpose(0, 1) if self.is_transposed else image


def list_orientations(settings: Predict) -> list[Orientation]:
    """Return 1, 4 or 8 orientations, those that keep the image's shape first."""
    flips = ((), (0,), (1,), (0, 1))
    if settings.flips:
        transpositions = (False, True) if settings.rotations else (False,)
        return [Orientation(value, axes) for value in transpositions for axes in flips]
    rotations = [(False, ()), (False, (0, 1)), (True, (0,)), (True, (1,))]
    return list(map(Orientation._make, rotations if settings.rotations else rotations[:1]))

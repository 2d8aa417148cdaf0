"""A disk cache of slides at the model's pixel size, so that each is resampled once."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ftu.competition import View
from ftu.config import Model
from ftu.data.digests import compute_digest, get_image_digest
from ftu.data.images.files import write_image
from ftu.data.images.pixels import Image, fill_unscanned_background
from ftu.data.resampling import (
    create_thumbnail,
    read_at_resolution,
    resample_mask_fraction,
)
from ftu.data.slides import Slide
from ftu.evaluation.simulation import simulate_image
from ftu.files import save_array
from ftu.inference.preprocessing import compute_input_shape, resize_input
from ftu.parallel import map_collecting_errors
from ftu.runs.run import Run


@dataclass(frozen=True)
class CachedSlide:
    id: str
    organ: str
    image_file: Path
    mask_file: Path
    weight: float = 1
    """Its sampling weight, relative to the other slides of its organ."""
    is_target: bool = False
    """Whether it is an adaptation target, which is not restained."""

    @property
    def simulated_file(self) -> Path:
        stain_seed = zlib.crc32(self.id.encode())  # the id determines the simulated stain
        return self.mask_file.with_suffix(f".{stain_seed:x}.simulated.npy")

    @property
    def thumbnail_file(self) -> Path:
        return self.image_file.with_suffix(".jpg")

    def load_image(self, view: View = "plain") -> Image:
        return np.load(self.image_file if view == "plain" else self.simulated_file, mmap_mode="r")

    def load_mask(self) -> NDArray[np.uint8]:
        """Return each pixel's foreground fraction as 0 to 255, of shape (height, width)."""
        return np.load(self.mask_file, mmap_mode="r")


@dataclass(frozen=True)
class SlideCache:
    directory: Path
    model: Model

    def get_entry(self, slide: Slide) -> CachedSlide:
        model, digest = self.model, compute_digest(slide)
        sizes = f"{slide.pixel_size}-{model.get_pixel_size(slide.organ)}"
        sizes += f"-{model.input_size}-{model.interpolation}" if model.input_size else ""
        image_name, mask_name = (
            f"{get_image_digest(digest)}-{sizes}.npy",
            f"{digest}-{slide.organ}-{sizes}.npy",
        )
        return CachedSlide(
            slide.id, slide.organ, self.directory / image_name, self.directory / mask_name
        )

    def add_slide(self, slide: Slide, simulated_pixel_size: float | None = None) -> CachedSlide:
        """Store the slide's missing files; with `simulated_pixel_size`, its simulated view too."""
        entry = self.get_entry(slide)
        shape = compute_input_shape(slide.shape, slide.pixel_size, slide.organ, self.model)
        files = [entry.image_file, entry.thumbnail_file]
        if not all(
            map(Path.exists, [*files, entry.simulated_file] if simulated_pixel_size else files)
        ):
            image = read_at_resolution(
                slide.path, slide.pixel_size, self.model.finest_pixel_size
            ).image
            save_array(entry.image_file, resize_input(image, shape, self.model))
            write_image(
                entry.thumbnail_file,
                fill_unscanned_background(create_thumbnail(image), resampled=True)[0],
            )
            if simulated_pixel_size:
                image = simulate_image(image, slide.label, simulated_pixel_size)
                simulated_shape = compute_input_shape(
                    image.shape[:2], simulated_pixel_size, slide.organ, self.model
                )
                save_array(entry.simulated_file, resize_input(image, simulated_shape, self.model))
        if slide.labels is not None and not entry.mask_file.exists():
            save_array(entry.mask_file, resample_mask_fraction(slide.labels, slide.shape, shape))
        return entry

    def add_scored_slides(self, run: Run, slides: Sequence[Slide]) -> list[CachedSlide]:
        """Store `slides` in each of the run's views."""
        is_simulated = "simulated" in run.views

        def add_views(slide: Slide) -> CachedSlide:
            return self.add_slide(
                slide,
                run.competition.get_simulated_pixel_size(slide.organ) if is_simulated else None,
            )

        return map_collecting_errors(add_views, slides, "resample")

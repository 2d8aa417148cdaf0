"""The submission kernel. To change it, pass an edited copy to `ftu kaggle bundle --script`."""

import runpy
from pathlib import Path

# `ftu kaggle bundle` fills these in, so that the kernel accepts no other version of its dataset.
DATASET = "ftu-bundle-files"
MANIFEST_SHA256 = "6c6de2b0223c8429545b0f1948c288e67e3e9deac7544c6d212de2529aaa65d0"

inputs = Path("../input")
datasets = [*inputs.glob(f"datasets/*/{DATASET}"), inputs / DATASET]  # Kaggle mounts it either way
bundle = runpy.run_path(f"{datasets[0]}/install_ftu.py")["install"](MANIFEST_SHA256)

import ftu  # noqa: E402 (the bundle holds it)

kernel = ftu.SubmissionKernel(bundle)


def predict(predictor: ftu.Predictor, slide: ftu.Slide) -> str:
    """One image's RLE. Your own post-processing goes here."""
    probabilities = kernel.probabilities(predictor, slide)  # at the model's pixel size
    threshold = predictor.threshold(slide.organ, slide.source)
    return ftu.rle.format_runs(ftu.to_intervals(probabilities, slide.shape, threshold))


# This uses every GPU, keeps to the time limit, and gives an empty mask to an image that fails.
masks = {slide.id: rle for slide, rle in kernel.predict_images(predict, bundle.runs)}
kernel.write_submission(masks)

if kernel.adapts:  # `--adapt`: learn from the test images. If that fails, the masks above stand.
    kernel.write_submission(masks | kernel.adapted_masks(predict, bundle.runs, masks))

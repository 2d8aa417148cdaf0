"""The submission kernel. To change it, pass an edited copy to `ftu kaggle bundle --script`."""

import runpy
from pathlib import Path

# `ftu kaggle bundle` fills these in, so that the kernel accepts no other version of its dataset.
DATASET = ""
MANIFEST_SHA256 = ""

inputs = Path("../input")
datasets = [*inputs.glob(f"datasets/*/{DATASET}"), inputs / DATASET]  # Kaggle has two mount layouts
bundle = runpy.run_path(f"{datasets[0]}/install_ftu.py")["install"](MANIFEST_SHA256)

import ftu  # noqa: E402 (the bundle provides it)

kernel = ftu.SubmissionKernel(bundle)


def predict(predictor: ftu.Predictor, slide: ftu.Slide) -> str:
    """Return one image's RLE. Unlike `[[postprocess.steps]]`, a change here is never scored."""
    probabilities = kernel.probabilities(predictor, slide)  # at the model's pixel size
    threshold = predictor.threshold(slide.organ, slide.source)
    allow_empty = kernel.permits_empty(slide)
    intervals = predictor.postprocess(probabilities, slide, threshold, allow_empty=allow_empty)
    return ftu.rle.format_runs(intervals)


# This uses every GPU, meets the time limit, and gives an empty mask to an image that fails.
masks = {slide.id: rle for slide, rle in kernel.predict_images(predict, bundle.runs)}
kernel.write_submission(masks)

if kernel.adapts:  # `--adapt`. If adaptation fails, the submission above is kept.
    kernel.write_submission(masks | kernel.adapted_masks(predict, bundle.runs, masks))

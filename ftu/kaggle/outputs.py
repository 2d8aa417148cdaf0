"""Validating a prediction kernel's output, from a rehearsal or from Kaggle."""

import logging
from pathlib import Path

from ftu.competition import Competition
from ftu.errors import InputError, format_truncated_list
from ftu.files import read_json
from ftu.kaggle.kernel.jobs import REPORT_FILE, SUBMISSION_FILE, PredictReport
from ftu.submission.validation import validate_against_shapes

log = logging.getLogger(__name__)


def check_output(directory: Path, competition: Competition) -> PredictReport:
    """Return the kernel's report, or raise if an image failed or the submission is invalid."""
    report = read_json(directory / REPORT_FILE, PredictReport)
    if report.failed:
        raise InputError(f"the kernel could not predict ids {format_truncated_list(report.failed)}")
    if report.adaptation and report.adaptation.error:
        raise InputError(f"the kernel could not adapt: {report.adaptation.error}")
    shapes = {slide_id: image.shape for slide_id, image in report.images.items()}
    result = validate_against_shapes(
        directory / SUBMISSION_FILE, shapes, competition, report.blanked
    )
    result.errors.raise_if_any()
    for message in result.warnings:
        log.warning("warning: %s", message)
    return report

"""Predicting the hidden test set, where no log is visible and one failure costs a submission."""

import gc
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ftu import rle
from ftu.data.directory import read_valid_slides
from ftu.data.slides import Slide
from ftu.data.tables import read_ids
from ftu.errors import DeadlineExceededError, ErrorCollector, format_truncated_list
from ftu.files import save_array, write_json
from ftu.inference.batch import load_predictors, map_slides
from ftu.inference.predictor import Predictor
from ftu.kaggle.kernel.install_ftu import InstalledBundle
from ftu.kaggle.kernel.jobs import (
    REHEARSAL_VARIABLE,
    REPORT_FILE,
    SUBMISSION_FILE,
    AdaptationReport,
    ImageReport,
    PredictJob,
    PredictReport,
)
from ftu.kaggle.kernel.time_budget import TimeBudget, build_fallbacks, estimate_cost
from ftu.postprocessing.masks import is_uniform_output
from ftu.registry import load_plugin
from ftu.runs.layout import RunLayout
from ftu.runs.run import Run, RunLike
from ftu.submission.writing import write_submission

log = logging.getLogger(__name__)

_MIN_IMAGES_WITH_A_UNIT = 20  # among this many, some image holds a unit even if masks may be empty

PredictFunction = Callable[[Predictor, Slide], str]
"""Returns an image's column-major RLE."""


class SubmissionKernel:
    """The test images of an installed bundle, its time limit, and its submission.

    Args:
        bundle: The result of `install()` in the bundle's `install_ftu.py`.

    Attributes:
        slides: The images to predict: all, unless the bundle was made with `--only`.
        adapts: Whether the bundle was made with `--adapt`.

    Raises:
        SystemExit: Too many rows or images are invalid.
    """

    def __init__(self, bundle: InstalledBundle) -> None:
        self._bundle, self._job = bundle, PredictJob.model_validate(bundle.job)
        self._competition, errors = self._job.competition, ErrorCollector()
        for plugin in bundle.plugins:
            load_plugin(plugin)
        self._deadline = bundle.started + 3600 * self._job.hours
        self._ids = read_ids(bundle.data / self._competition.paths.test_table, self._competition)
        # The competition's table is authoritative, whatever its files' tags state.
        self._valid_slides = read_valid_slides(
            bundle.data, "test", self._competition, errors, trust_table=True
        )
        for message in errors:
            log.warning("%s", message)
        resolve_source = self._competition.resolve_source
        self.slides = [
            slide
            for slide in self._valid_slides
            if self._job.only.includes(slide.organ, resolve_source(slide.source))
        ]
        self.adapts = self._job.adapt is not None
        self._caches_probabilities = self.adapts
        self._adaptation_directory = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        # Kaggle's visible run has one image, and a rehearsal must be quick.
        self._is_trial = len(self._ids) == 1 or REHEARSAL_VARIABLE in os.environ
        images = {
            slide.id: ImageReport(organ=slide.organ, source=slide.source, shape=slide.shape)
            for slide in self._valid_slides
        }
        self._report = PredictReport(
            images=images,
            blanked=sorted(images.keys() - {slide.id for slide in self.slides}),
            failed=[slide_id for slide_id in self._ids if slide_id not in images],
        )
        self._predicted_slides: list[Slide] = []
        self._uniform_ids: set[str] = set()
        self._max_failures = compute_max_failures(len(self.slides) + len(self._report.failed))
        self._check_failure_count()

    def probabilities(self, predictor: Predictor, slide: Slide) -> NDArray[np.float16]:
        """Return an image's probabilities from 0 to 1, at the model's pixel size.

        Args:
            predictor: The predictor that the script's `predict` function received.
            slide: One of `slides`.

        Raises:
            InputError: The image cannot be read.
        """
        values = predictor.predict_slide_probabilities(slide)
        if is_uniform_output(values):
            self._uniform_ids.add(slide.id)
        if self._caches_probabilities and slide in self._list_targets():
            with suppress(Exception):  # must not fail this image; adaptation recomputes the file
                from ftu.adaptation.teachers import get_teacher_file

                save_array(
                    get_teacher_file(
                        RunLayout(Path(self._adaptation_directory.name)).cache_directory, slide
                    ),
                    values,
                )
        return values

    def permits_empty(self, slide: Slide) -> bool:
        """Return False if an empty mask for `slide` always scores 0 in this competition."""
        return self._competition.permits_empty(slide.organ, slide.source)

    def predict_images(
        self, predict: PredictFunction, runs: Sequence[RunLike]
    ) -> Iterator[tuple[Slide, str]]:
        """Yield each of `slides` with its RLE, using every GPU and meeting the time limit.

        Args:
            predict: Returns one image's column-major RLE. If it raises, the mask is empty.
            runs: The ensemble's run directories.

        Raises:
            SystemExit: Too many images failed, or the model is broken.
        """
        report = self._report
        predictors = load_predictors(list(map(Run.open, runs)), self.slides, self._job.options)
        # A probe may select none of the visible rows. That run must still exercise the model.
        slides = (
            self.slides
            or [slide for slide in self._valid_slides if slide.organ in predictors[0].organs][:1]
        )
        self._predicted_slides = slides
        fallbacks = list(map(build_fallbacks, predictors))
        costs = list(map(estimate_cost, fallbacks[0]))
        budget, start_time = TimeBudget(costs, slides, self._deadline), time.time()

        def predict_timed(levels: Sequence[Predictor], slide: Slide) -> str | None:
            image_start_time = time.time()
            mask = predict_or_log(predict, levels[budget.level], slide)
            report.images[slide.id].seconds = time.time() - image_start_time
            return mask

        has_any_mask = False
        for slide, mask in map_slides(predict_timed, fallbacks, slides):
            budget.record_slide(slide)
            has_any_mask |= bool(mask)
            if mask is None:
                report.failed.append(slide.id)
                self._check_failure_count()
            if self.slides:
                yield slide, mask or ""
        self._check_model_output(slides, has_any_mask=has_any_mask)
        report.devices = [str(predictor.members[0].device) for predictor in predictors]
        report.start_up_seconds, report.seconds = (
            start_time - self._bundle.started,
            time.time() - start_time,
        )
        report.share_of_work = costs[budget.level] / costs[0]

    def adapted_masks(
        self, predict: PredictFunction, runs: Sequence[RunLike], masks: Mapping[str, str]
    ) -> dict[str, str]:
        """Adapt `runs` to the private source's images, and return replacement RLEs by id.

        If adaptation fails or times out, the result is empty. An organ whose
        masks diverge from the teachers' is left out.

        Args:
            predict: As for `predict_images`.
            runs: The teachers' run directories.
            masks: The unadapted RLEs, by id.

        Raises:
            SystemExit: Either happened, and the bundle was made with `--require-adapt`.
        """
        targets = [slide for slide in self._list_targets() if slide.id not in self._report.failed]
        report = self._report.adaptation = AdaptationReport(
            images=len(targets), trial=self._is_trial
        )
        self._caches_probabilities = False
        try:
            adapted = (
                self._adapt_and_predict(predict, runs, targets, masks, report) if targets else {}
            )
        except DeadlineExceededError:
            report.error = "it ran out of time"
        except Exception as error:  # the unadapted submission is already written
            report.error = str(error) or repr(error)
        else:
            log.info("adapted in %d steps; %d masks are replaced", report.steps, len(adapted))
            if not self._is_trial and (report.kept_unadapted or not adapted):
                self._exit_if_adaptation_is_required(
                    f"it kept unadapted masks: {report.kept_unadapted}"
                )
            return adapted
        self._exit_if_adaptation_is_required(report.error)
        log.warning("adaptation failed, so the unadapted masks are kept: %s", report.error)
        return {}

    def write_submission(self, masks: Mapping[str, str]) -> None:
        """Write `submission.csv` in the competition's format, with a row for every id.

        Args:
            masks: Column-major RLEs by id. A missing id gets an empty mask.
        """
        competition, rows = self._competition, dict.fromkeys(self._ids, "")
        for slide in self._valid_slides:
            rows[slide.id] = masks.get(slide.id, "")
            if competition.rle_order != "columns":
                rows[slide.id] = competition.encode_rle(rle.parse(rows[slide.id]), slide.shape)
        write_json(REPORT_FILE, self._report.model_dump())
        write_submission(SUBMISSION_FILE, rows, competition)

    def _list_targets(self) -> list[Slide]:
        private_source = self._competition.private_source
        targets = [
            slide for slide in self._predicted_slides if private_source in (None, slide.source)
        ]
        return targets or (self._predicted_slides[:1] if self._is_trial else [])

    def _exit_if_adaptation_is_required(self, cause: str) -> None:
        if self._job.requires_adaptation:
            # Kaggle must not score the unadapted masks.
            SUBMISSION_FILE.unlink(missing_ok=True)
            sys.exit(f"error: the bundle requires adaptation, which failed: {cause}")

    def _adapt_and_predict(
        self,
        predict: PredictFunction,
        runs: Sequence[RunLike],
        targets: Sequence[Slide],
        masks: Mapping[str, str],
        report: AdaptationReport,
    ) -> dict[str, str]:
        from ftu.kaggle.kernel import adaptation  # imports the training libraries

        gc.collect()
        torch.cuda.empty_cache()  # releases the teachers' memory
        directory, adapted = Path(self._adaptation_directory.name), {}
        teachers = list(map(Run.open, runs))
        adaptation.adapt_in_subprocess(
            teachers,
            self._job,
            self._bundle.data,
            targets,
            directory,
            self._deadline,
            is_trial=self._is_trial,
        )
        student = Run.open(directory)
        report.steps = student.config.train.steps
        for slide, mask in map_slides(
            partial(predict_or_log, predict), load_predictors([student], targets), targets
        ):
            if time.time() > self._deadline:
                raise DeadlineExceededError
            if slide.id in masks and (mask or (mask == "" and self.permits_empty(slide))):
                adapted[slide.id] = mask
        replaced = [slide for slide in targets if slide.id in adapted]
        report.kept_unadapted = adaptation.find_divergent_organs(replaced, masks, adapted)
        for organ, change in report.kept_unadapted.items():
            log.warning(
                "the adapted %s masks diverge (%s), so the unadapted ones are kept", organ, change
            )
        return {
            slide.id: adapted[slide.id]
            for slide in replaced
            if slide.organ not in report.kept_unadapted
        }

    def _check_failure_count(self) -> None:
        if len(failed := self._report.failed) > self._max_failures:
            sys.exit(
                f"error: too many images failed, more than {self._max_failures}: ids "
                f"{format_truncated_list(failed)}"
            )

    def _check_model_output(self, slides: Sequence[Slide], *, has_any_mask: bool) -> None:
        """Fail on a broken model. A few images without a unit are no evidence of one."""
        must_find_unit = len(slides) >= _MIN_IMAGES_WITH_A_UNIT or not all(
            map(self.permits_empty, slides)
        )
        if must_find_unit and {slide.id for slide in slides} <= {
            *self._uniform_ids,
            *self._report.failed,
        }:
            sys.exit("error: the probabilities are uniform on every image, so the model is broken")
        if must_find_unit and not has_any_mask:
            sys.exit("error: every mask is empty, so the model is broken")


def predict_or_log(predict: PredictFunction, predictor: Predictor, slide: Slide) -> str | None:
    """Return a validated RLE, or log the exception and return None."""
    try:
        return rle.format_runs(rle.parse(predict(predictor, slide), slide.shape))
    except Exception as error:
        log.warning("id %s failed: %s", slide.id, error)
        return None


def compute_max_failures(image_count: int) -> int:
    """Return 3, or 1% of the images if that is more, but at most half of them."""
    return min(max(3, image_count // 100), image_count // 2)

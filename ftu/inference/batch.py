"""Predicting many slides on every device."""

from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue

from ftu.competition import DEFAULT_COMPETITION, Competition
from ftu.data.slides import Slide
from ftu.errors import InputError, format_truncated_list
from ftu.inference.options import PredictOptions
from ftu.inference.predictor import Predictor
from ftu.models import devices
from ftu.parallel import map_in_threads
from ftu.runs.run import Run


def load_predictors(
    runs: Sequence[Run], slides: Sequence[Slide], options: PredictOptions | None = None
) -> list[Predictor]:
    """Load the ensemble on each device. Raise if it cannot predict every organ of `slides`."""
    predictors = [Predictor.from_runs(runs, device, options) for device in devices.list_devices()]
    if unknown := sorted({slide.organ for slide in slides} - predictors[0].organs):
        raise InputError(f"none of the runs was trained on {format_truncated_list(unknown)}")
    return predictors


def map_slides[P, T](
    function: Callable[[P, Slide], T], predictors: Sequence[P], slides: Sequence[Slide]
) -> Iterator[tuple[Slide, T]]:
    """Yield each slide in order, with the result of `function` on an idle predictor."""
    idle_predictors = SimpleQueue[P]()

    def process_slide(slide: Slide) -> tuple[Slide, T]:
        predictor = idle_predictors.get()
        try:
            return slide, function(predictor, slide)
        except InputError as error:
            raise InputError(f"id {slide.id}: {error}") from error
        finally:
            idle_predictors.put(predictor)

    with devices.divide_threads(len(slides)) as concurrency:
        for predictor in [*predictors] * concurrency:
            idle_predictors.put(predictor)
        yield from map_in_threads(process_slide, slides, "predict", idle_predictors.qsize())


def predict_rle(
    predictor: Predictor, slide: Slide, competition: Competition = DEFAULT_COMPETITION
) -> str:
    """Return the slide's row for a submission to `competition`."""
    allow_empty = competition.permits_empty(slide.organ, slide.source)
    intervals = predictor.predict_file(
        slide.path, slide.organ, slide.pixel_size, slide.source, allow_empty=allow_empty
    )
    return competition.encode_rle(intervals, slide.shape)

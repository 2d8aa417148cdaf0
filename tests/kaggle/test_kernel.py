import json
import os
import runpy
import time
from functools import partial

import pytest
import tifffile
import torch
from safetensors.torch import load_file, save_file

import ftu
from ftu.adaptation import adapt as adapt_module
from ftu.competition import DEFAULT_COMPETITION
from ftu.errors import InputError
from ftu.files import get_resource_directory
from ftu.inference.predictor import Predictor
from ftu.kaggle.kernel import adaptation
from ftu.kaggle.kernel.install_ftu import InstalledBundle
from ftu.kaggle.kernel.jobs import PredictJob, RowFilter
from ftu.kaggle.kernel.submission import compute_max_failures
from ftu.models import devices
from ftu.training import workers
from tests.helpers import build_tiny_config, edit_csv, filter_rows, read_csv, record_calls

ADAPT = {"adapt.steps": 20, "adapt.pixel_size": 8, "adapt.lr": 1e-3}


@pytest.fixture
def run_kernel(run, writable_data, tmp_path, monkeypatch):
    """Runs `kernels/submission.py` in this process. Returns each id's RLE, and the report."""
    monkeypatch.chdir(tmp_path)
    script = compile(
        (get_resource_directory("kernels") / "submission.py").read_text(), "script.py", "exec"
    )

    def run_kernel(only=(), hours=9, adapt=None, runs=(run,), **options):
        job = PredictJob(only=RowFilter.parse(only), hours=hours, adapt=adapt, **options)
        bundle = InstalledBundle(
            list(runs), [], writable_data, job.model_dump(), time.time(), tmp_path
        )
        monkeypatch.setattr(runpy, "run_path", lambda _: {"install": lambda _: bundle})
        exec(script, {})
        masks = {row["id"]: row["rle"] for row in read_csv(tmp_path / "submission.csv")}
        return masks, json.loads((tmp_path / "report.json").read_text())

    return run_kernel


@pytest.fixture
def in_process_adaptation(monkeypatch):
    monkeypatch.setattr(adaptation, "run_in_processes", lambda jobs, *_, **__: jobs[0][1]())


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:2000])


def test_unreadable_images_get_empty_masks_and_log_lines(run_kernel, writable_data, caplog):
    truncate_file(writable_data / "test_images/100001.tiff")
    (writable_data / "test_images/100002.tiff").unlink()
    edit_csv(writable_data / "test.csv", lambda rows: rows[2].update(pixel_size=""))
    masks, report = run_kernel()
    invalid_ids = ["100001", "100002", "100003"]
    assert (
        [slide_id for slide_id in masks if not masks[slide_id]]
        == sorted(report["failed"])
        == invalid_ids
    )
    assert len(masks) == 15
    assert all(slide_id in caplog.text for slide_id in invalid_ids)


def test_exceeding_the_failure_limit_fails_the_kernel(run_kernel, writable_data, tmp_path):
    for slide_id in (100001, 100004, 100007, 100010):
        truncate_file(writable_data / f"test_images/{slide_id}.tiff")
    with pytest.raises(SystemExit, match="too many images failed"):
        run_kernel()
    assert not (tmp_path / "submission.csv").exists()


def test_the_failure_limit_scales_with_the_image_count():
    assert [compute_max_failures(count) for count in (1, 2, 20, 529)] == [0, 1, 3, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("bias", "weight_scale"), [(-9.2, 0), (-9.2, 1e-2), (5, 0), (-200, 0)])
def test_a_model_with_a_uniform_output_fails_the_kernel(
    run_kernel, writable_run, bias, weight_scale
):
    for path in writable_run.glob("fold_*/weights.safetensors"):
        weights = load_file(path)
        weights["body.segmentation_head.0.weight"] *= weight_scale
        weights["body.segmentation_head.0.bias"].fill_(bias)
        save_file(weights, path)
    with pytest.raises(SystemExit, match="the model is broken"):
        run_kernel(runs=[writable_run])


def test_a_probe_blanks_the_other_rows(run_kernel):
    masks, report = run_kernel(["organ=Lung", "organ=kidney", "source=HuBMAP"])
    assert [slide_id for slide_id in masks if masks[slide_id]] == [
        "100002",
        "100003",
        "100008",
        "100009",
    ]
    assert len(report["blanked"]) == 11


@pytest.mark.parametrize("condition", ["lung", "organ=liver", "source=gtex"])
def test_an_invalid_probe_condition_is_rejected(condition):
    with pytest.raises(InputError):
        RowFilter.parse([condition]).validate_names(DEFAULT_COMPETITION)


def test_an_expired_deadline_selects_the_cheapest_predictor_for_every_image(run_kernel):
    masks, report = run_kernel(hours=0)
    assert all(masks.values())
    assert report["share_of_work"] == pytest.approx(1 / 12)


def test_images_are_distributed_over_all_devices(run_kernel, monkeypatch):
    monkeypatch.setattr(devices, "list_devices", lambda: [torch.device("cpu")])
    single_device_masks, _ = run_kernel()
    used, original = set(), Predictor.predict_slide_probabilities
    monkeypatch.setattr(devices, "list_devices", lambda: [torch.device("cpu")] * 2)
    monkeypatch.setattr(
        Predictor,
        "predict_slide_probabilities",
        lambda *args, **kwargs: used.add(id(args[0])) or original(*args, **kwargs),
    )
    assert run_kernel()[0] == single_device_masks
    assert len(used) == 2


def test_the_table_overrides_image_metadata_in_the_kernel(run_kernel, writable_data):
    baseline_masks, _ = run_kernel()
    image = writable_data / "test_images/100011.tiff"
    tifffile.imwrite(
        image, tifffile.imread(image), resolution=(2e4, 2e4), resolutionunit="CENTIMETER"
    )
    assert run_kernel()[0] == baseline_masks


@pytest.mark.slow
@pytest.mark.usefixtures("in_process_adaptation")
def test_adapting_replaces_hubmaps_masks_within_a_probe(run_kernel):
    unadapted_masks, _ = run_kernel(["organ=prostate"])
    adapted_masks, report = run_kernel(["organ=prostate"], adapt=ADAPT)
    assert [
        slide_id
        for slide_id in adapted_masks
        if adapted_masks[slide_id] != unadapted_masks[slide_id]
    ] == [
        "100011",
        "100012",
    ]
    assert (report["adaptation"]["steps"], report["adaptation"]["error"]) == (20, None)


@pytest.mark.slow
@pytest.mark.usefixtures("in_process_adaptation")
def test_a_frozen_encoder_teaches_but_the_student_starts_from_the_other_run(
    run, run_kernel, data, tmp_path, monkeypatch
):
    config = build_tiny_config(
        "model.architecture=light", "model.freeze_encoder=true", "train.cached_views=1"
    )
    frozen = ftu.train(config, data, tmp_path / "frozen", folds=0)
    students = record_calls(monkeypatch, adapt_module, "save_run")
    _, report = run_kernel(["organ=prostate"], adapt=ADAPT, runs=[frozen.directory, run])
    assert (report["adaptation"]["steps"], report["adaptation"]["error"]) == (20, None)
    ((student,),) = students
    assert student.metadata.adaptation.teachers == ["frozen", run.name]
    assert student.config.model.architecture == "unet"


@pytest.mark.usefixtures("in_process_adaptation")
def test_the_visible_run_exercises_adaptation_even_in_a_probe(run_kernel, writable_data):
    filter_rows(writable_data / "test.csv", lambda row: row["id"] == "100015")
    masks, report = run_kernel(["organ=lung"], adapt={"adapt.pixel_size": 8})
    assert masks == {"100015": ""}
    assert (report["adaptation"]["steps"], report["adaptation"]["error"]) == (4, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "hours", "cause"),
    [
        (partial(os.abort), 9, "exited with code -6"),
        (partial(time.sleep, 600), 1e-3, "out of time"),
    ],
    ids=["crash", "hang"],
)
def test_unadapted_masks_are_kept_after_a_crash_or_timeout(
    run_kernel, monkeypatch, caplog, tmp_path, job, hours, cause
):
    def fake_adaptation(_, *args, **options):
        written.append(read_csv(tmp_path / "submission.csv"))
        workers.run_in_processes([("adaptation", job)], *args, **options)

    written = []
    monkeypatch.setattr(adaptation, "run_in_processes", fake_adaptation)
    masks, report = run_kernel(["organ=prostate"], hours, ADAPT)
    assert masks == {row["id"]: row["rle"] for row in written[0]}
    assert masks["100011"]
    assert cause in report["adaptation"]["error"]
    assert "the unadapted masks are kept" in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("in_process_adaptation")
def test_a_divergent_organ_keeps_its_unadapted_masks(run_kernel, monkeypatch, caplog):
    only, threshold = ["organ=prostate", "organ=spleen"], Predictor.threshold
    unadapted_masks, _ = run_kernel(only)

    def get_zero_spleen_threshold(predictor, organ, source=None):
        is_student = len(predictor.members[0].networks) == 1
        return 1e-9 if is_student and organ == "spleen" else threshold(predictor, organ, source)

    monkeypatch.setattr(Predictor, "threshold", get_zero_spleen_threshold)
    adapted_masks, report = run_kernel(only, adapt=ADAPT)
    assert [
        slide_id
        for slide_id in adapted_masks
        if adapted_masks[slide_id] != unadapted_masks[slide_id]
    ] == [
        "100011",
        "100012",
    ]
    assert list(report["adaptation"]["kept_unadapted"]) == ["spleen"]
    assert "the adapted spleen masks diverge" in caplog.text
    with pytest.raises(SystemExit, match=r"requires adaptation.*spleen"):
        run_kernel(only, adapt=ADAPT, requires_adaptation=True)


@pytest.mark.slow
def test_the_kernel_does_not_train_on_labels_that_a_teacher_replaced(
    run_kernel, writable_data, tmp_path, monkeypatch
):
    (tmp_path / "fixed.csv").write_text("id,rle\n4,1 1\n")
    teacher = ftu.train(
        build_tiny_config(), writable_data, tmp_path / "run", relabel=tmp_path / "fixed.csv"
    )
    jobs = []
    monkeypatch.setattr(
        adaptation,
        "run_in_processes",
        lambda named_jobs, *_, **__: jobs.extend(dict(named_jobs).values()),
    )
    run_kernel(["organ=prostate"], adapt=ADAPT, runs=[teacher.directory])
    assert {slide.id for slide in jobs[0].args[1].train_slides} == teacher.slides.keys() - {"4"}


def test_required_adaptation_leaves_no_submission_when_it_fails(run_kernel, monkeypatch, tmp_path):
    def fail_adaptation(*_, **__):
        raise MemoryError

    monkeypatch.setattr(adaptation, "run_in_processes", fail_adaptation)
    with pytest.raises(SystemExit, match="requires adaptation, which failed: MemoryError"):
        run_kernel(["organ=prostate"], adapt=ADAPT, requires_adaptation=True)
    assert not (tmp_path / "submission.csv").exists()

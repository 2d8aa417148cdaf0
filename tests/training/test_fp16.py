"""The T4's path, in real fp16 on any device."""

import numpy as np
import pytest
import torch

from ftu import metrics
from ftu.data.images.files import read_image
from ftu.errors import InputError
from ftu.inference.predictor import Predictor
from ftu.models import devices
from ftu.training import loop
from tests.helpers import (
    build_tiny_config,
    build_tiny_state,
    record_calls,
    requires_cpu,
    train_folds,
)

SMALL = ("train.batch_size=2", "predict.flips=false", "train.organs=['prostate']")


@pytest.fixture(autouse=True)
def _fp16(run, monkeypatch):  # the shared run is trained first, at its usual precision
    monkeypatch.setattr(devices, "get_compute_dtype", lambda *_, **__: torch.float16)


def inject_overflow(monkeypatch, steps, original=loop.run_training_step):
    def run_training_step(state, batch):
        first = next(
            module for module in state.network.modules() if isinstance(module, torch.nn.Conv2d)
        )
        factor = 60_000 if state.step in steps else 1
        with first.register_forward_hook(lambda _, __, output: output * factor * factor):
            return original(state, batch)

    monkeypatch.setattr(loop, "run_training_step", run_training_step)


def test_batch_norms_statistics_are_aligned_for_cudnn():
    assert {buffer.data_ptr() % 64 for buffer in build_tiny_state().network.buffers()} == {0}


def test_one_overflow_is_skipped(data, tmp_path, monkeypatch):
    inject_overflow(monkeypatch, [3])
    run = train_folds(build_tiny_config("train.steps=12", *SMALL), data, tmp_path, [0])
    assert np.isfinite(run.results.load_probabilities(run.scores()["id"][0])).all()


def test_overflowing_at_every_step_stops_the_run(data, tmp_path, monkeypatch):
    inject_overflow(monkeypatch, range(99))
    with pytest.raises(InputError, match="overflows in fp16"):
        train_folds(build_tiny_config("train.steps=12", *SMALL), data, tmp_path, [0])


@requires_cpu
def test_the_scaler_is_in_the_checkpoint(data, tmp_path, monkeypatch):
    inject_overflow(monkeypatch, [2, 3, 4])
    config, steps = (
        build_tiny_config("train.steps=12", *SMALL),
        record_calls(monkeypatch, loop, "run_training_step"),
    )
    uninterrupted = train_folds(config, data, tmp_path / "unbroken", [0])
    train_folds(config, data, tmp_path / "broken", [0], deadline=0)
    resumed = train_folds(config, data, tmp_path / "broken", [0])
    assert steps[0][0].scaler.get_scale() == steps[-1][0].scaler.get_scale() <= 2**13
    assert (
        resumed.layout.get_weights_file(0).read_bytes()
        == uninterrupted.layout.get_weights_file(0).read_bytes()
    )


def test_an_image_that_overflows_is_predicted_again_in_fp32(run, data, caplog):
    image = read_image(data / "test_images/100011.tiff"), "prostate", 6.263
    predictor = Predictor.load(run, set="predict.flips=false")
    expected_mask = predictor.predict(*image)
    for network in predictor.members[0].networks:  # the same function, through larger numbers
        encoder = network.body.encoder.model
        with torch.no_grad():
            encoder.conv1[0].weight *= 1e6
            encoder.conv1[1].running_mean *= 1e6
            encoder.conv1[1].running_var *= 1e12
    assert metrics.dice(predictor.predict(*image), expected_mask) > 0.99
    assert "again in fp32" in caplog.text

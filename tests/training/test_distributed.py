import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ftu.errors import InputError
from ftu.files import read_json
from ftu.runs.metadata import History
from ftu.runs.run import Run
from ftu.training.loop import run_training_step
from tests.helpers import (
    TINY_OPTIONS,
    build_tiny_config,
    build_tiny_state,
    filter_rows,
    requires_cpu,
    train_folds,
)


@pytest.mark.slow
@requires_cpu
def test_torchrun_ranks_end_with_identical_weights(writable_data, tmp_path):
    filter_rows(writable_data / "train.csv", lambda row: row["organ"] == "prostate")
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    train = [
        Path(__file__).with_name("record_rank_weights.py"),
        tmp_path / "ranks",
        "train",
        "demo",
    ]
    train += ["--data", writable_data, "--out", tmp_path / "run", *TINY_OPTIONS]
    settings = ["--set=train.steps=40", "--set=train.batch_size=16", "--set=train.accumulate=2"]
    result = subprocess.run(
        [*torchrun, *train, *settings, "--fold=0", "--fold=1"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Mean Dice") == 1
    run = Run.open(tmp_path / "run")
    assert len(read_json(run.layout.get_history_file(1), History).loss) == 40
    assert run.summary()["dice"] > 0.55
    first, second = ((tmp_path / f"ranks{rank}").read_text().split() for rank in (0, 1))
    assert first == second
    assert len(set(first)) == 2


@requires_cpu
def test_gradient_accumulation_equals_the_full_batch_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr("ftu.models.devices.get_compute_dtype", lambda _: torch.float32)
    images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8)
    gradients = []
    for parts in (1, 4):
        state = build_tiny_state(f"train.accumulate={parts}")
        state.network.eval()  # batch statistics would differ
        run_training_step(state, [images, images[..., 0], torch.arange(8) % 5])
        gradients.append([weight.grad for weight in state.network.parameters()])
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("parts", [3, 8])
def test_an_indivisible_batch_size_is_rejected(data, tmp_path, parts):
    with pytest.raises(InputError, match=f"does not split into {parts} equal parts"):
        train_folds(build_tiny_config(f"train.accumulate={parts}"), data, tmp_path)

import json

import pytest
import torch

from ftu.config import Model
from ftu.models.costs import count_network_cost
from ftu.models.network import ModelSpec, Network
from ftu.training import estimating
from tests.helpers import (
    TINY_OPTIONS,
    assert_success,
    build_tiny_config,
    build_tiny_state,
    requires_cpu,
    run_cli,
    train_folds,
    train_tiny_run,
)


def test_grouped_convolutions_are_counted_by_their_weights():
    body = torch.nn.Sequential(
        torch.nn.Conv2d(3, 8, 1, bias=False),
        torch.nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False),
    )
    cost = count_network_cost(Network(body, ModelSpec(Model(), ["lung"], 32)), 32)
    first, second = 2 * 32**2 * 24, 2 * 32**2 * 72
    assert (cost.parameters, cost.forward_flop, cost.backward_flop) == (
        96,
        first + second,
        first + 2 * second,
    )


def test_estimate_counts_the_recipe_and_train_opens_with_it(data, tmp_path):
    arguments = ("estimate", "demo", "--data", data, *TINY_OPTIONS, "--set=train.steps=5")
    result = json.loads(assert_success(run_cli(*arguments, "--json")))
    parameter_count = sum(weight.numel() for weight in build_tiny_state().network.parameters())
    assert (result["parameters"], result["folds"], result["epochs"]) == (
        parameter_count,
        3,
        5 * 8 / 10,
    )
    assert result["measured"]["total_seconds"] > 3 * 5 * result["measured"]["step_seconds"] > 0
    parameters, _, measured, projected = assert_success(run_cli(*arguments)).splitlines()
    assert measured.startswith("Measured on")
    assert projected.startswith("Projected, not measured")
    assert train_tiny_run(data, tmp_path, "--fold=0").stderr.count(parameters) == 1


@requires_cpu
@pytest.mark.parametrize(
    "settings",
    [[], ["model.architecture=light", "model.freeze_encoder=true", "train.cached_views=2"]],
)
def test_timing_before_training_does_not_change_the_weights(
    two_organ_data, tmp_path, monkeypatch, settings
):
    untimed = train_folds(build_tiny_config(*settings), two_organ_data, tmp_path / "untimed", [0])
    monkeypatch.setattr(estimating, "_MIN_TIMED_TFLOP", 0)
    timed = train_folds(build_tiny_config(*settings), two_organ_data, tmp_path / "timed", [0])
    assert len({run.layout.get_weights_file(0).read_bytes() for run in (untimed, timed)}) == 1

import math

import pytest
import timm
import torch

import ftu
from ftu.config import Train, load_config
from ftu.data.directory import find_slide
from ftu.models.blocks import map_parameter_depths
from ftu.models.costs import count_network_cost
from ftu.training.loop import run_training_step
from ftu.training.losses import Objective
from tests.helpers import (
    ORGANS,
    assert_failure,
    build_tiny_config,
    build_tiny_state,
    record_calls,
    requires_cpu,
    train_folds,
    train_tiny_run,
)

CPU = torch.device("cpu")


def run_steps(state, count):
    size = state.settings.batch_size
    images = torch.randint(256, (size, 32, 32, 3), dtype=torch.uint8, generator=torch.Generator())
    batch = [images, images[..., 0], torch.arange(size) % 5]
    for _ in range(count):
        state.losses.append(
            run_training_step(state, [tensor.to(state.network.device) for tensor in batch]).item()
        )
    return state


@requires_cpu
@pytest.mark.parametrize(
    "optimizer", ["adamw", "adan", "lion", "lamb", "sgd", "madgrad", "adabelief", "muon"]
)
def test_any_optimizer_resumes_exactly(tmp_path, optimizer):
    settings = (f"train.optimizer={optimizer}", "train.steps=10")
    uninterrupted = run_steps(build_tiny_state(*settings), 2)
    assert type(uninterrupted.optimizer).__name__.lower() == optimizer
    uninterrupted.save(tmp_path / "checkpoint")
    resumed = build_tiny_state(*settings)
    resumed.restore(tmp_path / "checkpoint")
    weights = (run_steps(state, 2).network.state_dict() for state in (uninterrupted, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@requires_cpu
def test_muon_avoids_bf16_where_it_is_emulated(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict, raising=False)
    calls = record_calls(monkeypatch, torch, "addmm")
    run_steps(build_tiny_state("train.optimizer=muon"), 1)
    assert {arguments[0].dtype for arguments in calls} == {torch.float32}


def test_each_organ_is_seen_at_its_own_zoom(two_organ_data, tmp_path):
    run = train_folds(
        build_tiny_config("model.organ_zoom.lung=2"), two_organ_data, tmp_path / "run", [0]
    )
    predictor, scores = ftu.Predictor.load(run), run.scores()
    for slide in (find_slide(two_organ_data, slide_id) for slide_id in scores["id"]):
        stored = run.results.load_probabilities(slide.id)
        assert len(stored) == round(
            slide.shape[0] * slide.pixel_size / {"lung": 4, "prostate": 8}[slide.organ]
        )
        assert stored == pytest.approx(predictor.predict_slide_probabilities(slide), abs=0.02)
    student = ftu.adapt(
        run, two_organ_data, tmp_path / "student", set=["adapt.steps=2", "adapt.pixel_size=6"]
    )
    assert list(map(student.config.model.get_pixel_size, ("lung", "prostate"))) == [4, 6]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.optimizer=adamww", "did you mean 'adamw'"),
        ("train.optimizer=adahessian", "adahessian cannot be used"),
        ("train.optimizer_args.beta=0.5", "adamw cannot be used"),
        ("train.batch_size=1", "parts of 1 need model.norm=group"),
        ("train.auxiliary=[{weight=1}]", "the model has 0 auxiliary outputs"),
        ("model.args.aux_params.classes=1", "the losses do not fit outputs"),
        ("train.ignore_unlabelled.islet=0.5", "unknown organ 'islet'"),
        ("train.epochs=3", "not both"),
        ("augment.transforms=[{name='HistogramMatching'}]", "needs reference_images"),
        ("augment.transforms=[{name='FDA', p=0.01}]", "FDA needs fda_metadata"),
    ],
)
def test_an_unusable_setting_fails_before_the_run_is_saved(
    two_organ_data, tmp_path, setting, message
):
    assert_failure(train_tiny_run(two_organ_data, tmp_path / "run", "--set", setting), message)
    assert not (tmp_path / "run/run.json").exists()


def test_layer_decay_lowers_the_rate_block_by_block():
    vit = timm.create_model("test_vit")
    depths = map_parameter_depths(vit)
    weights = [vit.pos_embed, *(block.attn.qkv.weight for block in vit.blocks)]
    assert [depths[weight] for weight in weights] == list(range(len(vit.blocks), -1, -1))

    state = build_tiny_state("train.layer_decay=0.5", "train.encoder_lr=1e-3")
    scales = {
        weight: group["lr_scale"]
        for group in state.optimizer.param_groups
        for weight in group["params"]
    }
    encoder_scales = [scales.pop(weight) for weight in state.network.trained_encoder.parameters()]
    assert encoder_scales == sorted(encoder_scales)
    assert sorted(set(encoder_scales))[-2:] == pytest.approx([0.05, 0.1])
    assert set(scales.values()) == {1}


@requires_cpu
def test_gradient_checkpointing_stores_less_for_the_same_gradients():
    states = [
        run_steps(build_tiny_state(f"train.gradient_checkpointing={value}"), 2)
        for value in ("false", "true")
    ]
    torch.testing.assert_close(*(list(state.network.parameters()) for state in states))
    plain, checkpointed = (
        count_network_cost(state.network, 32).activation_count for state in states
    )
    assert checkpointed < plain
    assert not any("forward" in vars(module) for module in states[1].ema_network.modules())


def test_group_norm_keeps_a_pretrained_encoders_statistics():
    state = build_tiny_state("model.norm=group", "model.pretrained=true", "train.batch_size=1")
    buffers = [buffer.clone() for buffer in state.network.buffers()]
    run_steps(state, 2)
    torch.testing.assert_close(list(state.network.buffers()), buffers)
    assert any(
        isinstance(module, torch.nn.GroupNorm) for module in state.network.body.decoder.modules()
    )


def test_each_auxiliary_output_adds_its_own_weighted_loss():
    settings = Train(auxiliary=[{"weight": 2, "losses": {"bce": 1}}, {"weight": 0.5}])
    objective, organs = Objective(settings, ORGANS, CPU), torch.tensor([0, 3])
    logits, masks = torch.zeros(2, 4, 4), torch.full((2, 4, 4), 255, dtype=torch.uint8)
    added = objective([logits, logits, torch.zeros(2, 5)], masks, organs) - Objective(
        Train(), ORGANS, CPU
    )([logits], masks, organs)
    assert added == pytest.approx(2 * math.log(2) + 0.5 * math.log(5))


def test_only_confident_unlabelled_pixels_of_the_named_organ_are_ignored():
    objective = Objective(Train(ignore_unlabelled={"lung": 0.7}), ORGANS, CPU)
    logits = torch.tensor([[[2.0, 0.0, 2.0]]] * 2, requires_grad=True)
    masks = torch.tensor([[[0, 0, 255]]] * 2, dtype=torch.uint8)
    objective([logits], masks, torch.tensor([ORGANS.index("lung"), 0])).backward()
    assert logits.grad.sign().flatten(1).tolist() == [[0, 1, -1], [1, 1, -1]]


def test_epochs_follow_the_number_of_training_slides(data, two_organ_data, tmp_path):
    config = build_tiny_config().apply_overrides("train.epochs=4")
    runs = [
        train_folds(config, directory, tmp_path / name, [0])
        for name, directory in (("large", data), ("small", two_organ_data))
    ]
    assert [run.config.train.steps for run in runs] == [4 * 10 // 8, 4 * 4 // 8]
    assert train_folds(config, two_organ_data, tmp_path / "small", [1]).finished_folds == [0, 1]
    assert ftu.refit(runs[1], two_organ_data, tmp_path / "refit").config.train.steps == 4 * 6 // 8
    assert load_config(config, "train.steps=7").resolve_epochs(100).train.steps == 7


def test_the_rate_is_constant_until_its_decay_starts():
    settings = Train(steps=100, lr=1, decay=0.4)
    assert list(map(settings.compute_learning_rate, (10, 60, 80, 100))) == pytest.approx(
        [1, 1, 0.5, 0]
    )

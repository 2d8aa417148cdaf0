"""Each kind of recipe, through training, `predict` and a rehearsed bundle."""

import json

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

import ftu
from ftu import registry
from ftu.models import devices, encoders
from ftu.training import fold
from tests.helpers import (
    TINY,
    assert_failure,
    assert_success,
    build_tiny_config,
    read_csv,
    record_calls,
    run_cli,
    train_tiny_run,
)

PLUGIN = """
import albumentations as A
import torch

import ftu


@ftu.register_model("two_layers")
def two_layers(spec):
    width = spec.settings.args["width"]
    first = torch.nn.Conv2d(3, width, 5, stride=2, padding=2)
    return torch.nn.Sequential(first, torch.nn.ReLU(), torch.nn.Conv2d(width, spec.outputs, 1))


@ftu.register_loss("squared")
def squared(scale=1):
    return lambda logits, targets: scale * (logits.sigmoid() - targets).square().mean()


@ftu.register_transform("darken")
class Darken(A.ImageOnlyTransform):
    def apply(self, img, **params):
        return img // 2
"""
FULL_PRECISION_PLUGIN = """
import torch

import ftu


class FullPrecision(torch.nn.Module):
    def __init__(self, spec):
        super().__init__()
        self.head = torch.nn.Conv2d(3, spec.outputs, 1)

    def forward(self, pixels):
        with torch.autocast(pixels.device.type, enabled=False):
            return self.head(pixels.float())


ftu.register_model("full_precision")(FullPrecision)
"""
PLUGIN_SETTINGS = [
    *("model.architecture=two_layers", "model.args.width=4", "train.losses.squared.scale=2"),
    "augment.transforms=[{name='darken', p=0.5}]",
]
SMALL_VIT = "model.encoder_args={depth=3, embed_dim=24, num_heads=2}"
VIT = ["model.encoder=tu-vit_small_patch14_dinov2", SMALL_VIT]
FROZEN = [*VIT, "model.architecture=light", "model.freeze_encoder=true", "train.crop=42"]
SWIN = "model.encoder_args={embed_dim=8, depths=[1,1,1,1], num_heads=[1,1,1,1], window_size=8}"
RECIPES = {
    "swin": [
        "model.encoder=tu-swin_tiny_patch4_window7_224",
        SWIN,
        "train.crop=512",
        "train.batch_size=2",
        "train.steps=1",
        "predict.flips=false",
    ],
    "vit_unet": [*VIT, "train.encoder_lr=1e-4"],
    "vit_dpt": [
        VIT[0],
        "model.encoder_args={embed_dim=24, num_heads=2}",
        "model.architecture=dpt",
        "train.crop=64",
        "model.args={decoder_intermediate_channels=[8,8,8,8], decoder_fusion_channels=8}",
    ],
    "cached_features": [*FROZEN, "train.cached_views=2"],
    "losses": [
        "train.losses={focal=1, tversky={weight=0.5, alpha=0.3}}",
        "model.freeze_encoder=true",
    ],
    "augment": ["augment.cutmix=0.5", "augment.transforms=[{name='GridDistortion', p=0.5}]"],
    "organ_head": ["model.args.aux_params={dropout=0.1}", "train.auxiliary=[{weight=0.3}]"],
    "batch_of_one": ["model.norm=group", "train.batch_size=1", "train.gradient_checkpointing=true"],
    "adan": ["train.optimizer=adan", "train.layer_decay=0.8", "predict.rotations=true"],
    "missing_labels": [
        "train.ignore_unlabelled.lung=0.3",
        "model.organ_zoom.lung=1.5",
        "train.optimizer=muon",
    ],
    "one_organ": ["train.organs=['lung']"],
}


def format_set_options(settings):
    return [f"--set={setting}" for setting in settings]


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_loaded_plugins", {})
    (tmp_path / "mine.py").write_text(PLUGIN)
    return tmp_path / "mine.py"


@pytest.mark.slow
def test_every_recipe_trains_predicts_and_is_rehearsed(
    run, two_organ_data, external_data, plugin, tmp_path
):
    save_file(timm.create_model("test_resnet").state_dict(), weights := tmp_path / "w.safetensors")
    references = two_organ_data / "test_images"
    recipes = RECIPES | {
        "own": PLUGIN_SETTINGS,
        "references": [
            f"augment.transforms=[{{name='HistogramMatching', reference_images='{references}'}}]"
        ],
        "local_weights": ["model.pretrained=true", f"model.weights={weights}"],
        "init_from": [f"train.init_from={tmp_path / 'augment'}", "train.extra_weight=0.2"],
    }
    for name, settings in recipes.items():
        extra = external_data if name == "init_from" else None
        trained = ftu.train(
            "demo",
            two_organ_data,
            tmp_path / name,
            folds=0,
            set=[*TINY, *settings],
            plugin=plugin,
            extra=extra,
        )
        assert str(tmp_path) not in (trained.directory / "run.json").read_text()
    weights.unlink()
    ftu.average_weights(
        [tmp_path / "augment", tmp_path / "references"], two_organ_data, tmp_path / "averaged"
    )
    runs, options = (
        [tmp_path / name for name in (*recipes, "averaged")],
        ("--data", two_organ_data, "--out"),
    )
    assert_success(run_cli("predict", *runs, *options, tmp_path / "a.csv", "--plugin", plugin))
    assert_success(
        run_cli("kaggle", "bundle", *runs, "--out", tmp_path / "bundle", "--plugin", plugin)
    )
    assert_success(run_cli("kaggle", "rehearse", tmp_path / "bundle", *options, tmp_path / "b.csv"))
    assert read_csv(tmp_path / "a.csv") == read_csv(tmp_path / "b.csv")


@pytest.mark.slow
def test_a_plugin_is_part_of_the_run_and_runs_only_when_passed(two_organ_data, plugin, tmp_path):
    plugin.write_text(f"{PLUGIN}\nopen({str(tmp_path / 'ran')!r}, 'w').close()")
    options, run = (
        ("--plugin", plugin, "--set=train.cpu_processes=2", *format_set_options(PLUGIN_SETTINGS)),
        tmp_path / "run",
    )
    assert_failure(
        train_tiny_run(two_organ_data, run, *format_set_options(PLUGIN_SETTINGS)), "needs --plugin"
    )
    assert_success(train_tiny_run(two_organ_data, run, "--fold=0,1", *options))

    registry._loaded_plugins.clear()
    (tmp_path / "ran").unlink()
    predict = ("predict", run, "--data", two_organ_data, "--out", tmp_path / "a.csv")
    assert_failure(run_cli(*predict), "pass it with --plugin")
    assert_success(run_cli("report", run, "--out", tmp_path / "report.html"))
    assert not (tmp_path / "ran").exists()

    plugin.write_text(PLUGIN.replace("ReLU", "GELU"))
    assert_failure(
        train_tiny_run(two_organ_data, run, "--fold=0,1", *options), "the file was edited"
    )
    assert_failure(run_cli(*predict, "--plugin", plugin), "unchanged")
    assert_success(run_cli(*predict, "--plugin", run / "trained_plugin.py"))
    plugin.write_text("import ftu\n1 / 0")
    assert_failure(run_cli(*predict, "--plugin", plugin), "mine.py line 2: ZeroDivisionError")


def test_a_plugin_model_may_disable_autocast(two_organ_data, plugin, tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "get_compute_dtype", lambda _: torch.bfloat16)
    plugin.write_text(FULL_PRECISION_PLUGIN)
    settings = [*TINY, "model.architecture=full_precision"]
    run = ftu.train("demo", two_organ_data, tmp_path / "run", folds=0, set=settings, plugin=plugin)
    assert ftu.predict(run, two_organ_data, plugin=plugin)["rle"].ne("").all()


def test_an_invalid_vit_crop_size_suggests_a_valid_one(two_organ_data, tmp_path):
    assert_failure(
        train_tiny_run(
            two_organ_data, tmp_path / "run", *format_set_options([*FROZEN, "train.crop=64"])
        ),
        "such as 70",
    )


@pytest.mark.slow
def test_features_are_computed_once_for_all_folds_and_never_leak(
    two_organ_data, tmp_path, monkeypatch
):
    encodings = record_calls(monkeypatch, encoders.TimmFeatures, "forward")
    fits = record_calls(monkeypatch, fold, "train_network")
    settings = [*TINY, *FROZEN, "train.cached_views=4", "predict.flips=false"]
    run = ftu.train("demo", two_organ_data, tmp_path / "run", set=settings)
    assert (
        sum(len(pixels) for _, pixels in encodings) == 3 + 1 + 6 * 4 + 6 * 2
    )  # validation, counting operations, caching, scoring
    for number, (_, crops, *_) in enumerate(fits):
        assert {entry.id for entry in crops.slides} == {
            slide_id for slide_id, entry in run.slides.items() if entry.fold != number
        }
    assert run.layout.get_weights_file(0).exists()
    assert not any("blocks" in name for name in load_file(run.layout.get_weights_file(0)))
    encodings.clear()
    ftu.predict(run, two_organ_data)
    assert len(encodings) == 6
    adapted = ftu.adapt(
        run, two_organ_data, tmp_path / "out", set=["adapt.steps=2", "adapt.pixel_size=8"]
    )
    assert len(ftu.predict(adapted, two_organ_data)) == 6


def test_a_hub_model_config_is_stored_for_offline_use(two_organ_data, tmp_path, monkeypatch):
    hub = tmp_path / "hub"
    hub.mkdir()
    source = timm.create_model("vit_small_patch14_dinov2", depth=3, embed_dim=24, num_heads=2)
    save_file(source.state_dict(), hub / "model.safetensors")
    described = {
        "architecture": "vit_small_patch14_dinov2",
        "pretrained_cfg": {"mean": [0.7] * 3, "std": [0.2] * 3},
    }
    (hub / "config.json").write_text(
        json.dumps(described | {"model_args": {"depth": 3, "embed_dim": 24, "num_heads": 2}})
    )
    with monkeypatch.context() as patch:
        patch.setattr(
            "timm.models._hub.hf_hub_download", lambda repo_id, filename, **_: hub / filename
        )
        settings = [
            *TINY,
            *FROZEN[2:],
            "model.pretrained=true",
            "model.weights=hf-hub:lab/pathology",
        ]
        run = ftu.train("demo", two_organ_data, tmp_path / "run", folds=0, set=settings)
    (network,) = ftu.Predictor.load(run, set="predict.precision=fp32").members[0].networks
    assert network.mean.ravel().tolist() == pytest.approx([0.7 * 255] * 3)
    assert network.shared_encoder.model.patch_embed.proj.weight.cpu().equal(
        source.patch_embed.proj.weight
    )


def test_init_from_uses_the_fold_with_the_same_held_out_slides(run, data, tmp_path):
    settings = build_tiny_config(
        f"train.init_from={run}", "train.lr=1e-9", "train.steps=1", "train.organs=['lung']"
    )
    child_run, parent_run = ftu.train(settings, data, tmp_path / "later"), ftu.open_run(run)
    for number in child_run.folds:
        new, old = (
            load_file(directory.layout.get_weights_file(number))
            for directory in (child_run, parent_run)
        )
        head = "body.segmentation_head.0.weight"
        assert (new[head] - old[head][2:3]).abs().max() < 1e-6  # lung's output
    assert_failure(
        train_tiny_run(
            data, tmp_path / "other", "--set", f"train.init_from={run}", "--set=folds.seed=1"
        ),
        "would be too high",
    )


def test_prediction_settings_change_without_training(writable_run, data, tmp_path, monkeypatch):
    fits, before = (
        record_calls(monkeypatch, fold, "train_network"),
        ftu.open_run(writable_run).summary()["dice"],
    )
    settings = {"predict.flips": False, "predict.scales": [0.7]}
    rescored = ftu.rescore(writable_run, data, tmp_path / "rescored", set=settings)
    assert rescored.summary()["dice"] != before == ftu.open_run(writable_run).summary()["dice"]
    assert ftu.evaluate(rescored, data).dice.mean() == pytest.approx(rescored.summary()["dice"])
    summary = ftu.open_run(writable_run).summary()
    with pytest.raises(ftu.InputError, match=r"(?s)predict.flips was True.*ftu rescore"):
        ftu.train(build_tiny_config("train.steps=150"), data, writable_run, set=settings)
    assert (ftu.open_run(writable_run).summary(), fits) == (summary, [])
    with pytest.raises(ftu.InputError, match=r"only predict\.\*"):
        ftu.rescore(writable_run, data, tmp_path / "other", set={"train.lr": 1})


def test_given_thresholds_override_the_tuned_ones(run):
    predictor = ftu.Predictor.load(run, threshold=["0.3", "lung=0.2", "hubmap.lung=0.1"])
    pairs = [("kidney", "HPA"), ("lung", "HPA"), ("lung", "HuBMAP")]
    assert [predictor.threshold(*pair) for pair in pairs] == [0.3, 0.2, 0.1]
    for threshold_text, message in (
        ("lung=2", "between 0 and 1"),
        ("islet=0.2", "no run was trained"),
    ):
        with pytest.raises(ftu.InputError, match=message):
            ftu.Predictor.load(run, threshold=threshold_text)
    with pytest.raises(ftu.InputError, match="pass --threshold"):
        ftu.Predictor.load(run, set="predict.threshold=0.2")

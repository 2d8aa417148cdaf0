import argparse
import pathlib

import albumentations as A
import cv2
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import tifffile
import torch
from safetensors.torch import save_file

import ftu
from ftu import registry
from ftu.models.checkpoints import read_checkpoint, select_tensors
from tests.helpers import assert_failure, assert_success, read_csv, run_cli, set_column

WIDTHS = [16, 8, 8]
SETTINGS = [
    *("model.encoder=tu-test_resnet", f"model.decoder_channels={WIDTHS}", "model.input_size=64"),
    *("train.crop=64", "train.batch_size=2"),
]
OPTIONS = ["--config=notebook", *(f"--set={setting}" for setting in SETTINGS)]
PLUGIN = """
import torch
import ftu

ftu.register_model("one_layer")(lambda spec: torch.nn.Conv2d(3, spec.outputs, 3, padding=1))
"""


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def build_unet(seed=0, classes=1, **options):
    torch.manual_seed(seed)
    options = {"encoder_depth": 3, "decoder_channels": WIDTHS, "classes": classes} | options
    model = smp.Unet("tu-test_resnet", encoder_weights=None, **options).eval()
    model.segmentation_head[0].weight.data *= 4  # so that the output depends clearly on the input
    return model


def add_prefix(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def save_unets(directory, count, **options):
    paths = [directory / f"fold{fold}.pth" for fold in range(count)]
    for fold, path in enumerate(paths):
        torch.save(build_unet(fold, **options).state_dict(), path)
    return paths


@pytest.fixture
def folded_data(two_organ_data):
    set_column(two_organ_data / "train.csv", "fold", [0, 0, 1])
    return two_organ_data


@pytest.mark.parametrize(
    ("classes", "settings", "channel"),
    [
        (1, [], 0),
        (2, [], 1),
        (5, [], 3),
        (2, ["model.output_organs=prostate,lung"], 0),
        (1, ["model.channel_order=bgr", "model.interpolation=linear"], 0),
    ],
)
def test_probabilities_equal_those_of_a_notebook(
    two_organ_data, tmp_path, classes, settings, channel
):
    (path,) = save_unets(tmp_path, 1, classes=classes)
    run = ftu.import_model(
        path, "notebook", two_organ_data, tmp_path / "run", set=SETTINGS + settings
    )
    image = tifffile.imread(two_organ_data / "test_images/100010.tiff")
    is_opencv_default = "model.channel_order=bgr" in settings
    interpolation = cv2.INTER_LINEAR if is_opencv_default else cv2.INTER_AREA
    resized = cv2.resize(
        image[..., ::-1] if is_opencv_default else image, (64, 64), interpolation=interpolation
    )
    with torch.no_grad():
        logits = build_unet(0, classes)(
            torch.tensor(A.Normalize()(image=resized)["image"]).permute(2, 0, 1)[None]
        )
    actual = ftu.Predictor.load(run, set="predict.precision=fp32").probabilities(
        image, "prostate", 0.4
    )
    expected = logits[0, channel].sigmoid()
    assert expected.std() > 0.02  # a constant output would hide wrong preprocessing
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_each_file_format_gives_the_same_tensors(tmp_path):
    model = build_unet()
    save_file(add_prefix("module.", model), tmp_path / "a.safetensors")
    torch.save(
        {"model": add_prefix("_orig_mod.", model), "dice": np.float64(0.7)}, tmp_path / "b.pth"
    )
    lightning = {
        "state_dict": add_prefix("net.", model) | {"mean": torch.ones(3)},
        "hyper_parameters": argparse.Namespace(data=tmp_path),
        "optimizer_states": [torch.optim.Adam(model.parameters()).state_dict()],
    }
    torch.save(lightning, tmp_path / "c.ckpt")
    torch.save(model.state_dict(), tmp_path / "d.bin")
    for path in tmp_path.iterdir():
        tensors = select_tensors(read_checkpoint(path), build_unet(1).state_dict())
        torch.testing.assert_close(tensors, dict(model.state_dict()))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_checkpoint_runs_no_code(tmp_path, is_zip):
    torch.save(
        CreatesFile(tmp_path / "ran"), tmp_path / "a.pth", _use_new_zipfile_serialization=is_zip
    )
    with pytest.raises(ftu.InputError, match=r"save model\.state_dict"):
        read_checkpoint(tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def test_two_networks_in_one_file_need_a_prefix():
    first, second = build_unet(0), build_unet(1)
    stored = add_prefix("model.", first) | add_prefix("ema.", second)
    with pytest.raises(ftu.InputError, match=r"--prefix: model\., ema\."):
        select_tensors(stored, first.state_dict())
    torch.testing.assert_close(
        select_tensors(stored, first.state_dict(), "ema."), dict(second.state_dict())
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"decoder_channels": [32, 8, 8]}, "decoder.blocks.0.conv1.0.weight has shape [32,"),
        ({"classes": 3}, "segmentation_head.0.weight has shape [3,"),
        ({"aux_params": {"classes": 5}}, "is not in the network; check model.args.aux_params"),
    ],
)
def test_a_mismatch_names_the_tensor_and_writes_nothing(folded_data, tmp_path, options, message):
    arguments = (
        *save_unets(tmp_path, 2, **options),
        "--data",
        folded_data,
        "--out",
        tmp_path / "run",
    )
    assert_failure(run_cli("import-model", *arguments, *OPTIONS), message)
    assert not (tmp_path / "run").exists()


def test_each_fold_needs_its_own_checkpoint(folded_data, tmp_path):
    (path,), options = (
        save_unets(tmp_path, 1),
        ("--data", folded_data, "--out", tmp_path / "run", *OPTIONS),
    )
    assert_failure(run_cli("import-model", path, *options), "needs 2 checkpoints")
    assert_failure(run_cli("import-model", path, path, *options), "each fold needs its own")


def test_checkpoints_of_unknown_folds_claim_no_score(folded_data, tmp_path):
    options = ("--data", folded_data, "--out", out := tmp_path / "run", "--unknown-folds", *OPTIONS)
    assert "no score" in assert_success(run_cli("import-model", *save_unets(tmp_path, 3), *options))
    assert ftu.open_run(out).finished_folds == [0, 1, 2]
    with pytest.raises(ftu.InputError, match="no out-of-fold score"):
        ftu.open_run(out).scores()
    assert_failure(run_cli("evaluate", out, "--data", folded_data), "would be too high")
    assert len(ftu.predict(out, folded_data)) == 6


@pytest.mark.slow
def test_an_imported_run_is_scored_and_blends_adapts_and_bundles(
    run, folded_data, tmp_path, monkeypatch
):
    monkeypatch.setattr(registry, "_loaded_plugins", {})
    paths, options = save_unets(tmp_path, 2), ("--data", folded_data, "--out")
    output = assert_success(run_cli("import-model", *paths, *options, tmp_path / "a", *OPTIONS))
    assert "Out of fold, folds 0, 1" in output
    imported = ftu.open_run(tmp_path / "a")
    assert (
        imported.scores()["dice"].tolist() == ftu.evaluate(imported, folded_data)["dice"].tolist()
    )

    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    for path in paths:
        torch.save(torch.nn.Conv2d(3, 1, 3).state_dict(), path)
    settings = [*SETTINGS, "model.architecture=one_layer"]
    custom = ftu.import_model(
        paths, "notebook", folded_data, tmp_path / "b", set=settings, plugin=plugin
    )
    blend = ftu.blend([imported, custom], tmp_path / "blend", weights={"lung": [0, 1]})
    adapted = ftu.adapt(imported, folded_data, tmp_path / "adapted", set="adapt.steps=2")
    assert len(ftu.compare([imported, custom])["recipe"].unique()) == 2

    runs = (blend.directory, adapted.directory, run)
    assert_success(run_cli("predict", *runs, *options, tmp_path / "a.csv"))
    assert_success(run_cli("kaggle", "bundle", *runs, "--out", tmp_path / "bundle"))
    assert_success(run_cli("kaggle", "rehearse", tmp_path / "bundle", *options, tmp_path / "b.csv"))
    assert read_csv(tmp_path / "a.csv") == read_csv(tmp_path / "b.csv")

import socket

import huggingface_hub
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from safetensors.torch import save_file

from ftu.config import list_presets, load_config, parse_config
from ftu.errors import InputError
from ftu.models.building import build_network
from ftu.runs.metadata import RunMetadata

IMAGES = torch.randint(256, (2, 64, 96, 3), dtype=torch.uint8)


def build(pretrained=False, **model):
    return build_network(parse_config({"model": model}), RunMetadata(), pretrained=pretrained)


@pytest.mark.parametrize("architecture", ["Unet", "unetplusplus", "FPN", "segformer", "linknet"])
@pytest.mark.parametrize("channels", [1, 3])
def test_architectures_accept_rgb_and_greyscale_input(architecture, channels):
    network = build(architecture=architecture, encoder="tu-test_resnet", channels=channels)
    assert network(IMAGES, torch.tensor([0, 4]))[0].shape == (2, 64, 96)


@pytest.mark.parametrize("preset", sorted(set(list_presets()) - {"texture"}))
def test_each_preset_names_a_network_that_runs(preset):
    with torch.device("meta"):
        network = build_network(load_config(preset), RunMetadata())
        assert network(IMAGES.to("meta"), torch.tensor([0, 4]))[0].shape == (2, 64, 96)


def test_each_organ_has_its_own_output():
    network = build(encoder="tu-test_resnet").eval()
    kidney, lung, kidney_again = network(IMAGES[[0, 0, 0]], torch.tensor([0, 2, 0]))[0]
    assert torch.allclose(kidney, kidney_again, atol=1e-5)
    assert not torch.allclose(kidney, lung, atol=1e-2)


@pytest.mark.parametrize(
    ("settings", "hint"),
    [({"architecture": "unt"}, "'unet'"), ({"encoder": "resnet35"}, "'resnet")],
)
def test_a_misspelt_name_gets_a_suggestion(settings, hint):
    with pytest.raises(InputError, match=f"did you mean {hint}"):
        build(**settings)


def test_unavailable_pretrained_weights_raise_an_error(monkeypatch):
    def raise_error(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(smp.encoders, "hf_hub_download", raise_error)
    with pytest.raises(InputError, match=r"(?s)could not be fetched: no route.*HF_HOME"):
        build(pretrained=True, encoder="resnet18")


@pytest.mark.parametrize(("stride", "widths"), [(2, (8, 8, 8)), (4, (8, 8))])
def test_a_truncated_decoder_has_no_unused_parameters(stride, widths):
    network = build(encoder="tu-test_efficientnet", decoder_channels=widths, output_stride=stride)
    (logits,) = network(IMAGES, torch.tensor([0, 4]))
    logits.sum().backward()
    assert logits.shape == (2, 64, 96)
    assert all(weight.grad is not None for weight in network.parameters())


@pytest.mark.parametrize(
    ("architecture", "name"),
    [
        ("unet", "test_resnet"),
        ("fpn", "test_efficientnet"),
        ("light", "test_vit"),
        ("unet", "test_vit"),
    ],
)
def test_a_local_file_of_weights_loads_with_their_normalisation(tmp_path, architecture, name):
    source = timm.create_model(name)
    save_file(source.state_dict(), tmp_path / "mine.safetensors")
    model = {"architecture": architecture, "encoder": f"tu-{name}"}
    network = build(pretrained=True, weights=str(tmp_path / "mine.safetensors"), **model)
    first = next(weight for weight in source.parameters() if weight.ndim == 4)
    assert any(torch.equal(first, weight) for weight in network.parameters())
    mean, std = (torch.tensor(source.pretrained_cfg[statistic]) for statistic in ("mean", "std"))
    torch.testing.assert_close(
        network.encode(IMAGES)[0, :, 0, 0], (IMAGES[0, 0, 0] / 255 - mean) / std
    )

    save_file({"other.weight": torch.rand(3, 3)}, tmp_path / "wrong.safetensors")
    with pytest.raises(InputError, match="does not hold weights"):
        build(pretrained=True, weights=str(tmp_path / "wrong.safetensors"), **model)


def test_a_stored_config_cannot_make_timm_read_a_file():
    with pytest.raises(InputError, match="cannot hold checkpoint_path"):
        build(encoder="tu-test_resnet", encoder_args={"checkpoint_path": "x.pth"})


def test_cached_weights_are_loaded_without_contacting_the_hub(tmp_path, monkeypatch):
    repository = tmp_path / "models--timm--test_resnet.r160_in1k"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    save_file(timm.create_model("test_resnet").state_dict(), snapshot / "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    lookups = []

    def reject_lookup(host, *_, **__):
        lookups.append(host)
        raise RuntimeError("no network in tests")

    monkeypatch.setattr(socket, "getaddrinfo", reject_lookup)
    build(pretrained=True, encoder="tu-test_resnet")
    assert (lookups, huggingface_hub.constants.HF_HUB_OFFLINE) == ([], False)

import pytest
import torch

from ftu import metrics
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.inference.predictor import Predictor
from ftu.models.devices import get_compute_dtype
from ftu.training.loop import run_training_step
from tests.helpers import build_tiny_config, build_tiny_state, train_folds

requires_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CARDS = [((7, 5), torch.float16), ((8, 0), torch.bfloat16)]


@pytest.mark.parametrize(("capability", "dtype"), CARDS)
def test_precision_depends_on_the_compute_capability(monkeypatch, capability, dtype):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert get_compute_dtype(torch.device("cuda")) == dtype


def test_cudnn_benchmark_is_enabled_only_in_training(data, tmp_path):
    seen = set()

    def record_mode(module, _):
        if isinstance(module, torch.nn.BatchNorm2d):
            seen.add((module.training, torch.backends.cudnn.benchmark))

    with torch.nn.modules.module.register_module_forward_pre_hook(record_mode):
        train_folds(build_tiny_config(), data, tmp_path, [0])
    assert (True, True) in seen
    assert (False, True) not in seen


@requires_gpu
@pytest.mark.parametrize(
    ("capability", "setting"),
    [((7, 5), "train.accumulate=1"), (None, "train.accumulate=2"), (None, "train.compile=true")],
)
def test_training_on_cuda_reaches_a_useful_dice(data, tmp_path, monkeypatch, capability, setting):
    if capability:
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    scores = train_folds(
        build_tiny_config("train.steps=150", setting), data, tmp_path, [0]
    ).summary()
    assert scores["dice"] > 0.55


@requires_gpu
def test_a_training_step_does_not_synchronize_with_the_gpu():
    state = build_tiny_state()
    images = torch.randint(256, (8, 32, 32, 3), dtype=torch.uint8, device="cuda")
    batch = [images, images[..., 0], torch.arange(8, device="cuda") % 5]
    first = run_training_step(state, batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [run_training_step(state, batch) for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < first


@requires_gpu
def test_gpu_and_cpu_masks_agree(run, data):
    predictors = [Predictor.load(run, device=device) for device in ("cpu", "cuda")]
    for slide in read_slides(data, "test"):
        image = read_image(slide.path), slide.organ, slide.pixel_size
        assert metrics.dice(*(candidate.predict(*image) for candidate in predictors)) > 0.98

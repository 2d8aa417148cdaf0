"""From images to masks."""

import json
import sys
import time

import cv2
import numpy as np
import torch

from ftu import metrics, rle
from ftu.config import load_config
from ftu.data.directory import read_slides
from ftu.data.images.files import read_image
from ftu.inference.batch import map_slides, predict_rle
from ftu.inference.members import EnsembleMember
from ftu.inference.predictor import Predictor
from ftu.models.building import build_network
from ftu.models.devices import enable_mixed_precision, get_default_device
from ftu.models.network import SegmentationModel
from ftu.runs.metadata import RunMetadata
from tests.benchmarks.bench import (
    FTU,
    LIKE_BASELINE,
    REFERENCE_RECIPE,
    get_peak_megabytes,
    print_ratios,
    run_python,
    time_interleaved,
    time_per_item,
)
from tests.helpers import ORGANS, SOURCES

THRESHOLDS = {source: dict.fromkeys(ORGANS, 0.5) for source in SOURCES}
BASELINE_SCRIPT = """
import pathlib, runpy, sys
baseline = runpy.run_path(sys.argv[1])
model = baseline["smp"].Unet("tu-resnet34", encoder_weights=True).to(baseline["DEVICE"]).eval()
model.segmentation_head[0].bias.data.fill_(-100)  # no noise to encode
for path in pathlib.Path(sys.argv[2]).iterdir():
    baseline["predict"]([model], path, 256)
"""


class ConstantModel(SegmentationModel):
    """A model that returns constant logits, made from a real prostate mask."""

    def __init__(self, bench):
        super().__init__(ORGANS)
        slide = next(
            entry for entry in read_slides(bench.mini, "train") if entry.organ == "prostate"
        )
        mask = cv2.resize(slide.label.draw_mask().astype("f4"), (256, 256))
        logits = 10 * cv2.GaussianBlur(mask, (0, 0), 2) - 5
        self.register_buffer("logits", torch.tensor(logits, device=get_default_device())[None])
        self.before = None

    def forward(self, *inputs):
        if self.before:  # a real network's time, without an untrained one's noise
            self.before(*inputs)
        return self.logits[None]

    def encode(self, images):
        return images

    def decode(self, images, organs, _):
        return list(self(images, organs))


def build_baseline_member(*settings):
    """An untrained network of the baseline's, made ready as a loaded run's is."""
    config = load_config(REFERENCE_RECIPE, [*LIKE_BASELINE, *settings])
    return EnsembleMember.prepare(
        config, [build_network(config, RunMetadata()).eval()], get_default_device()
    )


def time_predictions(bench, ftu_result, peer_result):
    """Seconds for an image: ours as `ftu predict` runs, ours alone, and the baseline's."""
    slides = read_slides(bench.full_size, "test")
    predictor = Predictor(
        [EnsembleMember(load_config(REFERENCE_RECIPE, LIKE_BASELINE), [ftu_result], [ORGANS])],
        THRESHOLDS,
    )
    concurrent_seconds = time_per_item(
        lambda batch: list(map_slides(predict_rle, [predictor], batch)), [slides * 2]
    )
    return (
        concurrent_seconds / (2 * len(slides)),
        time_per_item(lambda slide: predict_rle(predictor, slide), slides),
        time_per_item(lambda slide: bench.baseline.predict([peer_result], slide.path, 256), slides),
    )


def measure_prediction(bench):
    """Predicting a hidden-like image: one ResNet34 U-Net, 256 px, one view"""
    ftu_result, peer_result, device = (
        ConstantModel(bench),
        ConstantModel(bench),
        get_default_device(),
    )
    ftu_result.before = build_baseline_member().networks[0]
    peer_result.before = (
        bench.baseline.smp.Unet("tu-resnet34", encoder_weights=None).to(device).eval()
    )
    blank = torch.zeros(1, 256, 256, 3, device=device).byte(), torch.zeros(1, device=device).long()
    with torch.inference_mode(), enable_mixed_precision(device):
        bound = time_per_item(lambda inputs: ftu_result.before(*inputs)[0].cpu(), [blank] * 10)
    overlapped, _, baseline = time_predictions(bench, ftu_result, peer_result)
    print_ratios("Python", overlapped, baseline=baseline, network_alone=bound)

    run, data = bench.work / "like-baseline", bench.full_size
    bench.train(run, data, *LIKE_BASELINE, "train.steps=30", folds=[0])
    command, peer = time_interleaved(
        (*FTU, "predict", run, "--data", data, "--out", run / "submission.csv"),
        ("-c", BASELINE_SCRIPT, bench.get_tool_path("notebook_baseline"), data / "test_images"),
    )
    print_ratios("the whole process, for 20 images", command, baseline=peer)


def measure_prediction_overhead(bench):
    """The same, without the network"""
    overlapped, sequential, baseline = time_predictions(
        bench, ConstantModel(bench), ConstantModel(bench)
    )
    print_ratios("as ftu predict runs", overlapped, baseline=baseline)
    print_ratios("one image at a time", sequential, baseline=baseline)

    run, agreement = bench.work / "like-baseline", []
    bench.train(run, bench.full_size, *LIKE_BASELINE, "train.steps=30", folds=[0])
    predictor = Predictor.load(run, set="predict.precision=fp32")  # bf16 would add its own noise
    for slide in read_slides(bench.full_size, "test"):
        method = cv2.INTER_AREA if slide.shape[0] > 256 else cv2.INTER_LINEAR
        small = cv2.resize(read_image(slide.path), (256, 256), interpolation=method)
        values = predictor.probabilities(small, slide.organ, predictor.pixel_size).astype("f4")
        method = cv2.INTER_LINEAR if slide.shape[0] > 256 else cv2.INTER_AREA
        plain = cv2.resize(values, slide.shape, interpolation=method) > predictor.threshold(
            slide.organ
        )
        arguments = slide.path, slide.organ, slide.pixel_size
        fast = rle.draw(predictor.predict_file(*arguments, allow_empty=True), slide.shape)
        agreement.append(metrics.dice(plain, fast))
    print(f"  Dice with plain OpenCV: mean {np.mean(agreement):.5f}, least {min(agreement):.5f}")


def measure_tiling(bench):
    """Tiled prediction: a ResNet34 U-Net, 512 px tiles, a quarter overlapping"""
    core = read_image(read_slides(bench.full_size, "train")[0].path)
    on_glass = np.full((4096, 4096, 3), 240, np.uint8)
    on_glass[400:2400, 600:2600] = cv2.resize(core[600:-600, 600:-600], (2000, 2000))
    cases = {
        "2000 px of tissue": on_glass[400:2400, 600:2600],
        "the same on 4096 px of glass": on_glass,
    }
    for name, image in cases.items():
        np.save(file := bench.work / "large.npy", image)
        ftu_result, peer_result = (
            json.loads(run_python("-m", __name__, tiler, file).output) for tiler in ("ftu", "monai")
        )
        print_ratios(
            name,
            ftu_result["seconds"],
            MONAI=peer_result["seconds"],
            network_alone=ftu_result["in network"],
        )
        print(
            f"    memory added: ftu {ftu_result['megabytes']:.0f} MB; MONAI "
            f"{peer_result['megabytes']:.0f} MB"
        )


@torch.inference_mode()
def time_tiler(tiler, file):
    # MONAI 1.6 imports this decorator, which torch 2.16 lacks, for a network that is not used here.
    torch.jit.interface = getattr(torch.jit, "interface", lambda cls: cls)
    from monai.inferers import sliding_window_inference

    config, device = (
        load_config(REFERENCE_RECIPE, [*LIKE_BASELINE, "predict.tile=512"]),
        get_default_device(),
    )
    member = build_baseline_member("predict.tile=512") if tiler == "ftu" else None
    image = np.load(file)
    clock = []
    network = (
        member.networks[0] if member else build_network(config, RunMetadata()).to(device).eval()
    )
    network.body.register_forward_pre_hook(lambda *_: clock.append(-time.perf_counter()))
    network.body.register_forward_hook(lambda *_: clock.append(time.perf_counter()))
    memory, start_time = get_peak_megabytes(), time.perf_counter()
    if member:
        member.predict_probabilities(image, "kidney", config.model.pixel_size)
    else:
        pixels = torch.tensor(image, device=device).permute(2, 0, 1)[None].contiguous()
        sliding_window_inference(
            (pixels - network.mean) / network.std,
            *(512, 1, lambda tile: network.body(tile)[:, :1].sigmoid()),
            overlap=0.25,
            mode="gaussian",
        ).cpu()
    seconds, megabytes = time.perf_counter() - start_time, get_peak_megabytes() - memory
    print(json.dumps({"seconds": seconds, "megabytes": megabytes, "in network": sum(clock)}))


if __name__ == "__main__":
    time_tiler(*sys.argv[1:])

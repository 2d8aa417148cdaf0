import sys
from collections import Counter

import numpy as np
import pytest
import tifffile
import torch

from ftu.config import Augment
from ftu.data import stains
from ftu.data.reference_images import resolve_reference_images
from ftu.errors import InputError
from ftu.runs.metadata import RunMetadata
from ftu.training.augmentation import RandomDensity, Restain, build_augmentation
from ftu.training.cache import CachedSlide
from ftu.training.dataset import CropDataset, load_batches
from tests.helpers import build_tiny_config, draw_disc

MASK = draw_disc((300, 400), (80, 300), 12) * np.uint8(255)
IMAGE = np.dstack([200 - MASK // 2] * 3)


def sample_augmentations(count, **settings):
    augment = build_augmentation(Augment(**settings), 64)
    augment.set_random_seed(0)
    return [augment(image=IMAGE, mask=MASK) for _ in range(count)]


def test_image_and_mask_get_the_same_geometric_transform():
    for view in sample_augmentations(
        20, on_ftu=1, restain=0, density=1, colour=0, blur=0, sharpen=0
    ):
        assert view["mask"].any()
        assert np.abs(view["image"][..., 0] - (200 - view["mask"] / 2)).max() <= 2


def test_on_ftu_and_scale_control_the_crop_distribution():
    assert np.mean([view["mask"].any() for view in sample_augmentations(200, on_ftu=0)]) < 0.15
    areas = [
        view["mask"].sum() / MASK.sum() for view in sample_augmentations(100, on_ftu=1, scale=2)
    ]
    assert min(areas) < 0.4 < 2.5 < max(areas)


def test_restaining_changes_dab_and_preserves_the_background():
    image = np.array([[255 * np.exp(-stains.DAB), [255] * 3]], np.uint8)
    restain = Restain(p=1)
    restain.set_random_seed(0)
    tissue, glass = np.mean([restain(image=image)["image"][0] for _ in range(30)], axis=0)
    assert tissue[1] < min(tissue[0], tissue[2])
    assert glass.tolist() == [255] * 3


def test_random_density_scales_optical_density():
    random_density = RandomDensity(2.5)
    assert random_density.apply(np.array([[[255, 128, 0]]], np.uint8), 2).tolist() == [
        [[255, 64, 0]]
    ]


@pytest.fixture
def crops(tmp_path):
    np.save(tmp_path / "image.npy", np.random.default_rng(0).integers(0, 255, IMAGE.shape, "u1"))
    np.save(tmp_path / "mask.npy", MASK)
    slide = CachedSlide("1", "lung", tmp_path / "image.npy", tmp_path / "mask.npy")
    return lambda seed: CropDataset([slide], build_tiny_config(), RunMetadata(), seed)


def load_images(crops, device):
    """For a GPU, worker processes load them."""
    return torch.cat([batch[0] for batch in load_batches(crops, range(6), 2, torch.device(device))])


@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_samples_never_repeat_and_do_not_depend_on_workers(crops):
    single_process_images = load_images(crops(0), "cpu")
    assert torch.equal(single_process_images, load_images(crops(0), "cuda"))
    assert len(torch.cat([single_process_images, load_images(crops(1), "cpu")]).unique(dim=0)) == 24


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
@pytest.mark.filterwarnings("ignore:'pin_memory'")
def test_loader_workers_inherit_code_defined_at_run_time(crops, monkeypatch):
    monkeypatch.setattr(CropDataset, "__getitem__", lambda _, index: (index,))
    assert load_images(crops(0), "cuda").tolist() == list(range(12))


def test_sampling_follows_organ_shares_and_is_uniform_within_an_organ(tmp_path):
    slides = [
        CachedSlide(f"{organ}{n}", organ, tmp_path, tmp_path)
        for organ, count in (("kidney", 2), ("lung", 5))
        for n in range(count)
    ]
    crops = CropDataset(
        slides, build_tiny_config("augment.organ_shares=[3, 9, 1, 9, 9]"), RunMetadata(), 0
    )
    drawn = Counter(crops.get_slide(index).id for index in range(40))
    assert drawn == {"kidney0": 15, "kidney1": 15} | {f"lung{n}": 2 for n in range(5)}


def test_slides_are_sampled_by_weight(tmp_path):
    slides = [
        CachedSlide(str(target), "lung", tmp_path, tmp_path, weight=target)
        for target in (1, 0.25, 0.75)
    ]
    drawn = Counter(
        map(CropDataset(slides, build_tiny_config(), RunMetadata(), 0).get_slide, range(1200))
    )
    assert [drawn[slide] for slide in slides] == pytest.approx([600, 150, 450], abs=30)


def test_cutmix_pastes_image_and_mask_together_within_an_organ(tmp_path):
    slides = []
    for level, organ in ((60, "lung"), (120, "lung"), (180, "spleen")):
        for name, shape in (("image", (40, 40, 3)), ("mask", (40, 40))):
            np.save(tmp_path / f"{name}{level}.npy", np.full(shape, level, np.uint8))
        slides.append(
            CachedSlide(
                str(level), organ, *(tmp_path / f"{kind}{level}.npy" for kind in ("image", "mask"))
            )
        )
    plain = [
        f"augment.{setting}"
        for setting in ("restain=0", "density=1", "colour=0", "blur=0", "cutmix=1")
    ]
    crops, mixtures = CropDataset(slides, build_tiny_config(*plain), RunMetadata(), 0), set()
    for image, mask, _ in map(crops.__getitem__, range(40)):
        assert torch.equal(image[..., 0], mask)
        mixtures.add(tuple(mask.unique().tolist()))
    assert mixtures == {(60,), (120,), (60, 120), (180,)}


def test_albumentations_transforms_are_resolved_by_name():
    plain = {"restain": 0, "density": 1, "colour": 0, "blur": 0, "sharpen": 0}
    (view,) = sample_augmentations(1, transforms=[{"name": "InvertImg", "p": 1}], on_ftu=0, **plain)
    assert np.median(view["image"]) == 55
    for transform, message in (
        ({"name": "InvertImage"}, "'invertimg'"),
        ({"name": "Blur", "size": 3}, "size"),
    ):
        with pytest.raises(InputError, match=message):
            sample_augmentations(1, transforms=[transform])


def test_histogram_matching_takes_its_colours_from_the_stored_references(tmp_path):
    rng = np.random.default_rng(0)
    tifffile.imwrite(
        tmp_path / "a.tif", rng.normal((200, 60, 120), 10, (64, 64, 3)).astype(np.uint8)
    )
    transform = {
        "name": "HistogramMatching",
        "reference_images": str(tmp_path),
        "blend_ratio": [1, 1],
        "p": 1,
    }
    config = resolve_reference_images(
        build_tiny_config().apply_overrides({"augment.transforms": [transform]})
    )
    (tmp_path / "a.tif").unlink()
    image = rng.integers(256, size=(64, 64, 3), dtype=np.uint8)
    matched = build_augmentation(config.augment, 32).transforms[-1](image=image)["image"]
    assert matched.mean((0, 1)) == pytest.approx((200, 60, 120), abs=4)

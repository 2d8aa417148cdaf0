import copy
import math

import pytest
import torch

from ftu.config import Train
from ftu.training.loop import run_training_step
from ftu.training.losses import build_loss
from tests.helpers import build_tiny_state


def test_the_learning_rate_warms_up_then_decays_to_zero():
    rates = [Train(steps=200, lr=1, warmup=0.05).compute_learning_rate(step) for step in range(200)]
    assert rates[0] == pytest.approx(0.1)
    assert rates[:10] == sorted(rates[:10])
    assert rates[9:] == sorted(rates[9:], reverse=True)
    assert 0 < rates[-1] < 1e-3 < 0.99 < rates[9]


TARGETS = torch.tensor([[[[1.0, 1.0], [0.0, 0.0]]]])


def build_batch():
    images = torch.randint(256, (8, 32, 32, 3), generator=torch.Generator().manual_seed(0)).byte()
    return [images, images[..., 0], torch.arange(8) % 5]


def test_the_loss_has_known_values_for_zero_and_perfect_logits():
    loss = build_loss(Train(dice_weight=2))
    assert loss(0 * TARGETS, TARGETS) == pytest.approx(math.log(2) + 2 * (1 - 3 / 5))
    assert loss(40 * TARGETS - 20, TARGETS) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize(
    "name", ["dice", "jaccard", "tversky", "focal", "lovasz", "mcc", "soft_bce"]
)
def test_smp_losses_are_resolved_by_name_and_weighted(name):
    weighted_by_one, weighted_by_three = (
        build_loss(Train(losses={name: weight})) for weight in (1, 3)
    )
    right, wrong = 4 * TARGETS - 2, 2 - 4 * TARGETS
    assert 0 <= weighted_by_one(right, TARGETS) < weighted_by_one(wrong, TARGETS)
    assert weighted_by_three(wrong, TARGETS) == pytest.approx(3 * weighted_by_one(wrong, TARGETS))


def test_the_ema_warms_up_to_its_decay():
    state = build_tiny_state("train.steps=40", "train.averaging=0.1")
    for step, value in ((1, 8), (2, 0), (30, 0)):
        torch.nn.init.constant_(state.network.body.segmentation_head[0].bias, value)
        state.ema.update(state.network, step)
    expected = 8 * (1 - 2 ** (-2 / 3)) * 0.75
    assert state.ema_network.body.segmentation_head[0].bias.tolist() == pytest.approx(
        [expected] * 5
    )


def measure_weight_updates(*settings):
    """Return one step's change in the encoder's and decoder's weights and statistics."""
    state = build_tiny_state("train.weight_decay=0", *settings)
    parts = state.network.body.encoder, state.network.body.decoder
    original_states = [copy.deepcopy(part.state_dict()) for part in parts]
    run_training_step(state, [tensor.to(state.network.device) for tensor in build_batch()])
    return [
        {
            name: (tensor - original_state[name]).abs().max().item()
            for name, tensor in part.state_dict().items()
        }
        for part, original_state in zip(parts, original_states, strict=True)
    ]


def test_a_frozen_encoder_keeps_its_weights_and_statistics():
    encoder, decoder = measure_weight_updates("model.freeze_encoder=true")
    assert max(encoder.values()) == 0 < max(decoder.values())


def test_the_encoder_has_its_own_learning_rate():
    steps = [
        max(change for name, change in part.items() if name.endswith("weight"))
        for part in measure_weight_updates("train.encoder_lr=1e-4")
    ]
    assert steps == pytest.approx([1e-4, 1e-2], rel=0.01)

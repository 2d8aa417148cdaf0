"""Dice scores with the noise of real runs, to test and measure comparisons."""

import numpy as np


def simulate(rng, seeds, slides, gain=0.0, seed_noise=0.015):
    """Return two recipes' scores, each (seeds, slides), with slide, recipe and seed noise."""
    difficulty = 0.75 * rng.beta(4, 1.5, slides) + 0.1

    def simulate_recipe(shift):
        recipe_noise = 0.02 * rng.standard_t(3, slides)
        by_seed = rng.normal(0, seed_noise, (seeds, 1))
        residual = 0.04 * rng.standard_t(3, (seeds, slides))
        return np.clip(difficulty + shift + recipe_noise + by_seed + residual, 0, 1)

    return simulate_recipe(0), simulate_recipe(gain)

"""From an image to probabilities: tiling, test-time augmentation and ensembles."""

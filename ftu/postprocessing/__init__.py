"""From probabilities to a mask: thresholds, registered steps and the non-empty fallback."""

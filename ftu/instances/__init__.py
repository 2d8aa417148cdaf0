"""From a mask to its units: splitting, measuring, export and the verifier."""

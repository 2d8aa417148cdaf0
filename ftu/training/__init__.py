"""From labelled slides to a run directory."""

import os

# Otherwise albumentations goes online when it is imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"

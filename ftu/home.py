"""ftu's home directory, which holds wheels and the records of bundles and outputs."""

import os
import sys
from pathlib import Path


def get_home_directory() -> Path:
    if configured := os.environ.get("FTU_HOME"):
        return Path(configured)
    if sys.prefix != sys.base_prefix:  # a virtual environment keeps its own
        return Path(sys.prefix) / "share" / "ftu"
    import platformdirs  # imported late, since a kernel must not depend on it

    return platformdirs.user_data_path("ftu")

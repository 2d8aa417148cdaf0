import errno
import resource

import numpy as np
import pytest

from ftu.data.csv_files import write_csv
from ftu.data.images.files import write_image
from ftu.files import save_array


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else(tmp_path):
    class FailingCell:
        def __str__(self):
            raise OSError(errno.ENOSPC, "No space left on device")

    write_csv(path := tmp_path / "table.csv", ["id", "rle"], [("1", "")])
    with pytest.raises(OSError, match=r"No space left on device.*table\.csv"):
        write_csv(path, ["id", "rle"], [("2", "3 4"), ("3", FailingCell())])  # fails while writing
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"id,rle\n1,\n"]


@pytest.mark.parametrize(("write", "name"), [(save_array, "a.npy"), (write_image, "a.jpg")])
def test_a_write_error_names_its_cause_and_its_file(tmp_path, write, name):
    pixels = np.random.default_rng(0).integers(256, size=(300, 300, 3), dtype=np.uint8)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=rf"File too large.*{name}"):  # noqa: PT012
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
        try:
            write(tmp_path / name, pixels)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

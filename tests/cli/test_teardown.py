import os
import subprocess
import sys

import pytest

SCRIPT = """
import atexit, os, sys
from ftu.cli.teardown import skip_teardown_on_success
from ftu.registry import load_plugin

class Finalized:
    def __del__(self, write=os.write):
        write(2, b"teardown")

instance = Finalized()
with skip_teardown_on_success():
    atexit.register(print, "handler")
    print("result")
    {statement}
"""


@pytest.mark.parametrize(
    ("statement", "exit_code", "has_teardown"),
    [
        ("sys.exit(0)", 0, False),
        ("sys.exit(130)", 130, True),
        ("sys.exit('error')", 1, True),
        ("1 / 0", 1, True),
        ("load_plugin('plugin.py')", 0, True),
    ],
)
def test_exit_keeps_the_output_handlers_and_exit_code(tmp_path, statement, exit_code, has_teardown):
    (tmp_path / "plugin.py").write_text("import ftu")
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT.format(statement=statement)],
        capture_output=True,
        text=True,
        check=False,
        cwd=tmp_path,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
    )
    assert (result.returncode, result.stdout) == (exit_code, "result\nhandler\n")
    assert result.stderr.endswith("teardown") == has_teardown

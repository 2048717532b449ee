"""The wheel contains every file that a run needs, and the package never writes into its installation directory."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parent.parent
SMOKE_TEST_SOURCE = """
import sys
import neuroevo as ne

assert ne.__file__.startswith(sys.argv[1])
assert ne.search("example:iris", evaluations=2, effort=40, folds=0, quiet=True).pick().test_error < 0.3
ne.report(ne.run("elm", "example:iris", evaluations=1, quiet=True), "report.html")
"""


@pytest.mark.slow
def test_wheel_is_complete_and_unmodified_by_a_run(tmp_path):
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site_directory := tmp_path / "site")
        names = set(archive.namelist())
    expected_names = {
        str(path.relative_to(ROOT)) for path in (ROOT / "neuroevo").rglob("*.*") if "__pycache__" not in path.parts
    }
    expected_names |= {f"neuroevo/shipped/{path.relative_to(ROOT)}" for path in ROOT.glob("[ep]*s/*.toml")}
    assert {name for name in names if ".dist-info/" not in name} == expected_names
    environment = os.environ | {"PYTHONPATH": str(site_directory), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", SMOKE_TEST_SOURCE, site_directory], cwd=tmp_path, env=environment, check=True)
    assert {str(path.relative_to(site_directory)) for path in site_directory.rglob("*") if path.is_file()} == names

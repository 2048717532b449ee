"""Without the POSIX-only parts of the standard library, stored models work and training is refused in one line."""

import subprocess
import sys

import pytest
from test_output_files import STORED

SCRIPT = """
import signal, sys

sys.modules["fcntl"] = None
del signal.SIGALRM, signal.setitimer, signal.getitimer, signal.pthread_sigmask
import neuroevo as ne

for name in ("export", "export.onnx"):
    assert len(ne.load_export(name).predict("rows.csv")) > 0
run = ne.load("search")
assert run.status()["state"] == "finished"
assert len(run.pick().predict("rows.csv")) > 0
"""


def test_runs_and_exports_load_without_fcntl():
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=STORED, check=True)


@pytest.mark.parametrize("arguments", [["search", "example:iris", "--workers=1"], ["worker", "absent.json"]])
def test_training_is_refused_in_one_line(arguments, command, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("neuroevo.storage.locking.fcntl", None)
    [message] = command(*arguments, status=2).err.splitlines()
    assert "on Windows, use WSL" in message
    assert not list(tmp_path.iterdir())

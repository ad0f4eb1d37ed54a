"""The wheel, as a user gets it."""

import sys
import sysconfig
import zipfile
from pathlib import Path

from tests.processes import python, run

ROOT = Path(__file__).parent.parent


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    built = python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path / "dist", cwd=ROOT, cold=True)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next((tmp_path / "dist").iterdir())) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist() if ".dist-info" not in name} == {
            "es",
            "backprop_baseline",
        }
        assert {"es/py.typed", "es/cli/sweep/quick.toml", "backprop_baseline/learned/shipped.safetensors"} <= set(
            wheel.namelist()
        )
        wheel.extractall(tmp_path / "site")
    # -S skips the link to the checkout that the editable install left.
    path = f"{tmp_path / 'site'}:{sysconfig.get_path('purelib')}"
    result = run([sys.executable, "-S", "-m", "es", "train", "digits", "--steps", 2], {"PYTHONPATH": path}, tmp_path)
    assert result.returncode == 0, result.stderr
    assert len(list(tmp_path.glob("runs/digits-*/model.safetensors"))) == 1

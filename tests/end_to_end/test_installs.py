"""`lrpipe demo` from new environments outside the checkout. `make test-installs` runs these."""

import os
import subprocess
from pathlib import Path

import pytest
from helpers import ROOT

PYTHONS = os.environ.get("LRPIPE_PYTHONS", "").split()


@pytest.mark.parametrize("python", PYTHONS)
def test_the_demo_works_from_a_wheel_and_from_git(python, wheel):
    subprocess.run([python, "-m", "venv", "env"], check=True)
    install = ["env/bin/python", "-m", "pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]

    def demo(folder):
        return subprocess.run(["env/bin/lrpipe", "demo", "--folder", folder], capture_output=True, text=True)

    subprocess.run([*install, wheel], check=True)
    assert 'pip install ".[demo]"' in demo("none").stderr
    for folder, requirement in {"wheel": f"{wheel}[demo]", "git": f"lrpipe[demo] @ git+file://localhost{ROOT}"}.items():
        subprocess.run(["env/bin/python", "-m", "pip", "uninstall", "--quiet", "--yes", "lrpipe"], check=True)
        subprocess.run([*install, requirement], check=True)
        done = demo(folder)
        assert done.returncode == 0, done.stderr
        assert Path(done.stdout.split()[-1]).stat().st_size > 50_000

"""The built wheel."""

import subprocess
import sys
import zipfile

import pytest

from tests.support import (
    CELLS,
    ROOT,
    read_metrics,
)


@pytest.mark.slow
def test_wheel_runs_demo(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path],
        cwd=ROOT,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path)
    script = "from cfxlab import cli; assert cli.CONFIG_DIR.samefile('cfxlab/conf'); cli.main()"
    demo = [sys.executable, "-c", script, "+experiment=demo", *CELLS, "hydra.run.dir=run"]
    process = subprocess.run(demo, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert process.returncode == 0, process.stdout
    assert read_metrics(tmp_path / "run")["flipped"] and process.stdout.endswith(
        "report.html\n"
    )  # no library writes after it

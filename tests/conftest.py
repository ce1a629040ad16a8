import os
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

from cfxlab.cli import main
from cfxlab.utils.devices import get_default_device
from tests.simulated_device import register_simulated_device
from tests.support import write_images

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before any test imports onnxruntime

# A test uses an accelerator only through the `device` and `accelerator` fixtures, and never because `auto` finds one.
os.environ["CFXLAB_DEVICE"] = "cpu"
ACCELERATOR = (
    register_simulated_device()
    if get_default_device().type == "cpu"
    else torch.empty(0, device=get_default_device()).device
)

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("shared") and not os.environ.get("CFXLAB_SHARED"):
        pytest.skip("CFXLAB_SHARED is not set")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def accelerator():
    """The GPU if there is one, and otherwise the simulated device."""
    return ACCELERATOR


@pytest.fixture(scope="session", params=["cpu", "accelerator"])
def device(request):
    return ACCELERATOR if request.param == "accelerator" else torch.device("cpu")


@pytest.fixture(scope="session")
def shared():
    return Path(os.environ["CFXLAB_SHARED"])


@pytest.fixture(scope="session", autouse=True)
def _isolate_user_directories(tmp_path_factory):
    """Keep tests out of the user's cache and W&B settings. Workers share one cache, so a network trains once."""
    home = tmp_path_factory.mktemp("home")
    session_directory = home.parents[1 if "PYTEST_XDIST_WORKER" in os.environ else 0]
    os.environ.update(
        CFXLAB_CACHE=str(session_directory / "cache"), WANDB_CONFIG_DIR=str(home), WANDB_ERROR_REPORTING="false"
    )
    os.environ.pop("WANDB_MODE", None)
    os.environ.update(GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")


@pytest.fixture(scope="session", autouse=True)
def _keep_data_parallel_on_cpu():
    """`nn.DataParallel` would move the module that a test wraps to any accelerator."""
    with mock.patch.object(sys.modules["torch.nn.parallel.data_parallel"], "_get_available_device_type", lambda: None):
        yield


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture
def cli(monkeypatch, tmp_path):
    """The command line in this process, as if it had just started."""

    def run(*arguments):
        monkeypatch.setenv("CFXLAB_SECRETS", "")
        monkeypatch.setattr(sys, "argv", ["cfxlab", *map(str, arguments)])
        main()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return run


@pytest.fixture
def run_cli_expect_error(cli, capsys):
    """Run a command that must fail, and return its one message."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli(*arguments)
        errors = capsys.readouterr().err
        assert exit_info.value.code == 2
        assert "Traceback" not in errors
        (message,) = (line for line in errors.splitlines() if line.startswith("Error"))
        return message

    return run


@pytest.fixture
def image_root(tmp_path):
    return write_images(tmp_path / "photos")


@pytest.fixture
def small_image_root(tmp_path):
    """`image_root` with a third of its images, for tests that run pretrained networks at full size."""
    return write_images(tmp_path / "photos", count=4)


class QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path):
    """A directory, and the loopback URL at which it is served."""
    directory = tmp_path / "served"
    directory.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietHandler, directory=directory)) as httpd:
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield directory, f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()

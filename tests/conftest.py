import gc
import signal
import tempfile

import pytest
import torch

torch.set_num_threads(1)
# A shell makes a background job ignore SIGINT, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_folder_and_seed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _own_sockets(monkeypatch):
    # Not under tmp_path, whose name can exceed what a socket's address holds.
    with tempfile.TemporaryDirectory(prefix="sw-") as folder:
        monkeypatch.setenv("STEPWELL_RUNTIME_DIR", folder)
        yield


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail without a CUDA device, instead of skipping")


def pytest_configure(config):
    if config.getoption("require_gpu") and not torch.cuda.is_available():
        found = "sees no CUDA device" if torch.version.cuda or torch.version.hip else "was built without CUDA"
        raise pytest.UsageError(
            f"The GPU's checks need a GPU, and torch {torch.__version__} {found}. Run them on a machine that has one, "
            "with a CUDA build of torch: make test-gpu GPU_PYTHON=/path/to/python"
        )


def pytest_collection_finish(session):
    # Each full collection would otherwise walk all of torch, Lightning and the rest.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")

import gc
import os
import signal

import hypothesis
import pytest

import replaysvc
from tests.harness import ServerProcess, running_server

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tests run side by side, and idle threads of a numerical library spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A script's background job ignores SIGINT, and so would each process that a test sends Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("REPLAYSVC_TEST_EXAMPLES", 40)),
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or else each collection walks all of the frameworks that the tests import


@pytest.fixture
def server(tmp_path):
    """A `replaysvc serve` process, not yet started."""
    server = ServerProcess(tmp_path)
    yield server
    if server.process:
        server.kill()
        assert not server.events("not_json")


@pytest.fixture(scope="module")
def address(request):
    """Of a server with the test module's `CONFIG`."""
    with running_server(request.module.CONFIG) as server:
        yield server.address


@pytest.fixture(scope="module")
def replay(address):
    with replaysvc.connect(address, 30) as client:
        yield client

import pytest

import replaysvc
from tests.harness import running_server
from tests.watching.run import CONFIG


@pytest.fixture(scope="module")
def served():
    with running_server(CONFIG) as server:
        yield server


@pytest.fixture
def replay(served):
    with replaysvc.connect(served.address, 30) as client:
        yield client

import pytest

from tests.server.harness import ServerProcess


@pytest.fixture
def server(tmp_path):
    """Not yet started."""
    server = ServerProcess(tmp_path)
    yield server
    if server.process:
        server.kill()
        assert not server.events("not_json")

import contextlib

import pytest
import yaml

import replaysvc


@pytest.fixture(autouse=True)
def minari_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    return tmp_path / "minari"


@pytest.fixture
def serve(tmp_path_factory):
    """Takes a replay.yaml's text or its keys, and gives a client of a server that can save."""
    with contextlib.ExitStack() as stack:

        def start(text=None, **keys):
            config = replaysvc.Config(**(yaml.safe_load(text) if text else {}) | keys)
            server = replaysvc.serve(config, data_dir=tmp_path_factory.mktemp("data"))
            stack.enter_context(server)
            return stack.enter_context(replaysvc.connect(server.address, 60))

        yield start

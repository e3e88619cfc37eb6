"""The engine as a program of its own."""

import ast
import contextlib
import shutil
import sys
from pathlib import Path

import pytest

from replaysvc import Config, ReplayError
from replaysvc.server import engine, engine_handle, processes
from replaysvc.server.engine_handle import Engine, EngineRefused
from replaysvc.server.install import runtime
from replaysvc.server.settings import Settings
from tests.deployment.tools import free_port
from tests.harness import eventually, is_running, numbers

SOURCE = Path(engine.__file__).parent


def keep_waiting():
    pass


@contextlib.contextmanager
def started(folder):
    with contextlib.closing(Engine(runtime.find_or_install(), folder)) as process:
        yield process


def load(process):
    config = Config.model_validate({"tables": {"numbers": numbers()}})
    process.load(config, free_port(), Settings(), None, keep_waiting)


def test_it_imports_only_the_standard_library():
    nodes = [node for file in SOURCE.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    names = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    names |= {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    assert "ctypes" in names
    assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names


def test_it_refuses_commands_that_are_unknown_or_out_of_turn(tmp_path):
    (tmp_path / "json.py").write_text("raise SystemExit('run from the working folder')")
    with started(tmp_path) as process:
        load(process)
        for refused, accepted in [("save", "open"), ("dance", "seal")]:
            with pytest.raises(EngineRefused, match=f"unknown command '{refused}'"):
                process.command(refused, keep_waiting)
            process.command(accepted, keep_waiting)
        assert not process.saves.exists()


def test_another_protocol_is_an_error_that_blames_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(engine_handle, "PROTOCOL_VERSION", 0)
    with started(tmp_path) as process, pytest.raises(ReplayError, match="supervisor 0") as raised:
        load(process)
    assert not isinstance(raised.value, EngineRefused)


def test_it_ends_if_its_hook_on_bind_never_ran(tmp_path, monkeypatch):
    network = shutil.copytree(SOURCE, tmp_path / "engine") / "network.py"
    hook = 'native.redirect(reverb, "bind", self._callback)'
    network.write_text(network.read_text().replace(hook, ""))
    monkeypatch.setattr(processes, "_SERVER_PACKAGE", tmp_path)
    with started(tmp_path) as process:
        with pytest.raises(ReplayError, match="bypasses the hook on bind"):
            load(process)
        eventually(lambda: not is_running(process.pid))

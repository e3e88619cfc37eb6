"""The engine's install, for real: from the configured package index, through uv."""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from replaysvc.server.install import permissions, pythons
from replaysvc.server.install.folder import REVERB_LIBRARY, TENSORFLOW_LIBRARY
from tests.harness import COMMAND, eventually, numbers

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("reverb") is not None, reason="has dm-reverb"),
    pytest.mark.timeout(900),
]

INSTALL = [*COMMAND, "install-engine"]
FIRST_USE = [
    sys.executable,
    "-c",
    f"""
import numpy, replaysvc
server = replaysvc.serve({{"tables": {{"numbers": {numbers()}}}}})
with replaysvc.connect(server.address) as replay:
    replay.insert("numbers", numpy.array([7]))
    print(next(replay.batches("numbers", 2)).data)
""",
]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def launch(command, folder, environment=os.environ, **options):
    variables = {**environment, "REPLAYSVC_ENGINE_DIR": str(folder)}
    return subprocess.Popen(command, env=variables, **PIPES, **options)


def finish(process):
    out, errors = process.communicate()
    assert "Traceback" not in errors
    return process.returncode, out, errors


def failure(folder, environment):
    code, _, errors = finish(launch(INSTALL, folder, environment))
    assert (code, errors.count("error: ")) == (1, 1), errors
    assert not (folder / "unfinished").exists()
    return errors


def installed(folder):
    (path,) = folder.glob("dm-reverb-*")
    return path


@pytest.fixture
def offline(closed_url, tmp_path):
    """Variables under which the only index, named in a pip.conf, refuses connections."""
    config = tmp_path / "pip.conf"
    settings = f"\N{BYTE ORDER MARK}[global]\r\nindex_url = {closed_url}/conf\r\n"
    config.write_text(settings + "extra-index-url =\r\n  \r\nfind-links =\r\n  \r\n")
    return {k: v for k, v in os.environ.items() if not k.startswith(("PIP_", "UV_"))} | {
        "PIP_CONFIG_FILE": str(config),
        "XDG_CONFIG_HOME": str(tmp_path),
        "XDG_CONFIG_DIRS": str(tmp_path),
        "UV_PYTHON_INSTALL_MIRROR": f"{closed_url}/python",
        "UV_HTTP_RETRIES": "0",
    }


@pytest.fixture(scope="module")
def first_uses(tmp_path_factory):
    """Two at once, in a folder with an awkward name, under a umask that lets anyone write."""
    folder = tmp_path_factory.mktemp("install") / "new" / "my \N{SNOWMAN} [engine]"
    processes = [launch(FIRST_USE, folder, umask=0) for _ in range(2)]
    yield folder, [finish(process) for process in processes]
    shutil.rmtree(folder)


@pytest.fixture
def copy(first_uses, tmp_path):
    yield shutil.copytree(first_uses[0], tmp_path / "copy", symlinks=True)
    shutil.rmtree(tmp_path / "copy")


@contextlib.contextmanager
def mounted(folder, *arguments):
    folder.mkdir(exist_ok=True)
    if subprocess.run(["mount", *arguments, folder], capture_output=True).returncode:
        pytest.skip("mounting needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_two_first_uses_at_once_install_once(first_uses):
    folder, results = first_uses
    assert [(code, out) for code, out, _ in results] == [(0, "[7 7]\n")] * 2, results
    assert sum(errors.count("installing it") for _, _, errors in results) == 1
    assert sum(path.lstat().st_size for path in folder.rglob("*")) < 250e6


def test_a_read_only_copy_works_in_silence_with_no_network(copy, offline, tmp_path):
    with mounted(tmp_path / "node", "--bind", "--read-only", copy) as folder:
        assert finish(launch(FIRST_USE, folder, offline)) == (0, "[7 7]\n", "")
        os.truncate(installed(copy) / REVERB_LIBRARY, 1000)
        errors = failure(folder, offline)
    assert f"is damaged ({REVERB_LIBRARY}" in errors
    assert "Read-only file system" in errors


def flip_a_byte(path):
    with path.open("r+b") as file:
        first = file.read(1)
        file.seek(0)
        file.write(bytes([first[0] ^ 1]))


@pytest.mark.parametrize("name", [TENSORFLOW_LIBRARY, "contents.json"])
@pytest.mark.parametrize("damage", [Path.unlink, flip_a_byte])
def test_damage_is_named(copy, offline, name, damage):
    damage(installed(copy) / name)
    assert f"is damaged ({name}" in failure(copy, offline)


@pytest.mark.slow
def test_a_damaged_folder_is_rebuilt_after_two_interrupted_tries(copy, server):
    flip_a_byte(installed(copy) / REVERB_LIBRARY)
    for number in (signal.SIGINT, signal.SIGKILL):
        process = launch(
            INSTALL,
            copy,
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        eventually((copy / "unfinished/cache").exists)
        os.killpg(process.pid, number)
        assert finish(process)[0] != 0
        assert (copy / "unfinished").exists() == (number == signal.SIGKILL)
    server.launch({"numbers": numbers()}, env=os.environ | {"REPLAYSVC_ENGINE_DIR": str(copy)})
    eventually(lambda: server.events("serving") or server.process.poll(), seconds=800)
    assert "is damaged" in server.events("installing_engine")[0]["message"]
    server.stop()
    assert {path.name for path in copy.iterdir()} == {"install.lock", installed(copy).name}


def test_a_full_disk_is_named(tmp_path):
    with mounted(tmp_path / "small", "-t", "tmpfs", "-o", "size=20m", "tmpfs") as disk:
        errors = failure(disk / "engine", os.environ)
        assert shutil.disk_usage(disk).used < 1e6
    assert "No space left on device (it needs 1.1 GB" in errors


@pytest.mark.parametrize(
    ("variables", "winner"),
    [
        ([], "conf"),
        (["PIP_INDEX_URL"], "PIP_INDEX_URL"),
        (["PIP_INDEX_URL", "UV_DEFAULT_INDEX"], "UV_DEFAULT_INDEX"),
    ],
)
def test_with_no_network_the_users_index_is_named(tmp_path, offline, closed_url, variables, winner):
    errors = failure(tmp_path / "engine", offline | {v: f"{closed_url}/{v}" for v in variables})
    assert f"{closed_url}/{winner}/" in errors
    assert "replaysvc install-engine" in errors


def test_wheels_with_another_hash_are_refused(tmp_path, offline):
    for name in ("dm_reverb-0.14.0", "tensorflow_cpu-2.15.1"):
        project, version = name.split("-")
        info = tmp_path / "wheel" / f"{name}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {project}\nVersion: {version}"
        )
        archive = shutil.make_archive(tmp_path / name, "zip", info.parent, info.name)
        os.rename(archive, tmp_path / f"{name}-py3-none-any.whl")
    local = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    assert "Hash mismatch" in failure(tmp_path / "engine", offline | local)


def without_pythons(environment, folder):
    if pythons.OWN_VERSION in pythons.VERSIONS:
        pytest.skip("this Python can run the engine")
    return {**environment, **dict.fromkeys(("PATH", "PYENV_ROOT", "XDG_DATA_HOME"), str(folder))}


def test_no_python_and_no_network_says_what_to_install(tmp_path, offline, closed_url):
    errors = failure(tmp_path / "engine", without_pythons(offline, tmp_path))
    assert "Install Python 3.11 or 3.10" in errors
    assert f"{closed_url}/python" in errors


@pytest.mark.slow
def test_a_downloaded_python_moves_with_the_folder(tmp_path):
    """uv's download, from a local list that offers an archive of this machine's Python."""
    python = pythons.find(["3.11"]) or pytest.skip("there is no Python 3.11 to offer")
    with tarfile.open(tmp_path / "python.tar.gz", "w:gz", compresslevel=1, dereference=True) as tar:
        tar.add(python.path, "python/bin/python3.11")
        tar.add(
            python.path.parents[2] / "lib/python3.11",
            "python/lib/python3.11",
            filter=lambda f: None if f.name.endswith(("/site-packages", "/test", ".pyc")) else f,
        )
    entry = {"name": "cpython", "arch": {"family": "x86_64"}, "os": "linux", "libc": "gnu"}
    entry |= {"major": 3, "minor": 11, "patch": 0, "url": (tmp_path / "python.tar.gz").as_uri()}
    (tmp_path / "list.json").write_text(json.dumps({"cpython-3.11.0-linux-x86_64-gnu": entry}))
    environment = without_pythons(os.environ, tmp_path) | {
        "UV_PYTHON_DOWNLOADS_JSON_URL": str(tmp_path / "list.json"),
        "UV_PYTHON_DOWNLOADS": "manual",
    }
    code, _, errors = finish(launch(INSTALL, tmp_path / "here", environment))
    assert code == 0, errors
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert f"runs on {moved}/" in finish(launch(INSTALL, moved, environment))[1]
    assert finish(launch(FIRST_USE, moved, environment)) == (0, "[7 7]\n", "")


@pytest.mark.parametrize("part", ["..", ".", "reverb", TENSORFLOW_LIBRARY])
def test_nothing_is_run_from_where_anyone_can_write(copy, offline, part):
    path = (installed(copy) / part).resolve()
    path.chmod(0o777)
    assert f"anyone can write to {path}" in failure(copy, offline)


def test_who_else_can_write(tmp_path):
    if os.geteuid():
        pytest.skip("giving files away needs root")
    (file := tmp_path / "folder/file").parent.mkdir()
    file.touch(0o644)
    for owner, group, mode, problem in [
        (0, 0, 0o775, None),  # the user's own group
        (0, 0, 0o1777, None),  # as /tmp
        (0, 4321, 0o755, None),
        (0, 4321, 0o775, f"group 4321 can write to {file.parent}"),
        (4321, 0, 0o555, f"{file.parent} belongs to user 4321"),
    ]:
        os.chown(file.parent, owner, group)
        file.parent.chmod(mode)
        assert permissions.writable_by_others(file) == problem


def test_the_search_for_a_python_passes_over_what_it_cannot_use(tmp_path, monkeypatch):
    python = pythons.find() or pytest.skip("there is no Python for the engine here")
    shim = tmp_path / f"python{python.version}"
    shim.write_text("#!/bin/sh\nexit 127\n")  # as pyenv's, for a version that is not active
    shim.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{python.path.parent}")
    monkeypatch.setenv("UV_PYTHON_INSTALL_DIR", "/" + "unreadable even to root" * 20)
    assert pythons.find([python.version]) == python

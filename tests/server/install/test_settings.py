"""The engine's install under users' settings, with two tiny wheels in place of the real ones."""

import contextlib
import functools
import hashlib
import http.server
import os
import ssl
import struct
import subprocess
import sys
import threading
import zipfile

import pytest

from replaysvc.server.install import permissions, pythons
from replaysvc.server.install.folder import REVERB_LIBRARY, TENSORFLOW_LIBRARY
from tests.deployment.tools import make_certificates

LIBRARIES = {"one": REVERB_LIBRARY, "two": TENSORFLOW_LIBRARY}
INSTALL = """
import pathlib, sys
from replaysvc.errors import ReplayError
from replaysvc.server.install import folder
folder.PINS = pathlib.Path(sys.argv[1])
from replaysvc.server.install import runtime
try:
    found = runtime.from_engine_folder()
    print(found.reverb_library.read_text(), found.tensorflow_library.read_text())
except ReplayError as error:
    print(error)
"""
INSTALLED = "one two\n"


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """A folder that is an index when it is served. Each subfolder has one wheel."""
    folder, pins = tmp_path_factory.mktemp("wheels"), ""
    for name, library in LIBRARIES.items():
        (folder / name).mkdir()
        path, info = folder / name / f"{name}-1-py3-none-any.whl", f"{name}-1.dist-info"
        with zipfile.ZipFile(path, "w") as wheel:
            wheel.writestr(library, name)
            wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr(f"{info}/RECORD", "")
        pins += f"{name}==1 \\\n    --hash=sha256:{hashlib.sha256(path.read_bytes()).hexdigest()}\n"
    (folder / "pins.txt").write_text(pins)
    return folder


@contextlib.contextmanager
def serving(folder, certificate=None, password=None):
    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            if self.headers["Authorization"] == password:
                return super().send_head()
            return self.send_error(401)

    handler = functools.partial(Handler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def index(wheels):
    with serving(wheels) as url:
        yield url


@pytest.fixture
def install(wheels, closed_url, tmp_path):
    """Runs in a subfolder of `tmp_path`, with no settings of the machine's. Gives the output."""
    pythons.find() or pytest.skip("there is no Python for the engine here")
    own = ("PIP_", "UV_", "SSL_", "REQUESTS_", "CURL_")
    environment = {k: v for k, v in os.environ.items() if not k.startswith(own)} | {
        "REPLAYSVC_ENGINE_DIR": str(tmp_path / "cache/engine"),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_INDEX_URL": closed_url,
        "XDG_CONFIG_HOME": str(tmp_path),
        "XDG_CONFIG_DIRS": str(tmp_path),
        "UV_HTTP_RETRIES": "0",
    }
    (tmp_path / "src").mkdir()

    def install(*prefix, **variables):
        command = [*prefix, sys.executable, "-c", INSTALL, wheels / "pins.txt"]
        options = {"cwd": tmp_path / "src", "env": environment | variables, "text": True}
        return subprocess.check_output(command, **options)

    return install


def after_mounting(*arguments):
    """A prefix for a command that alone sees the mount."""
    script = f'mount {" ".join(map(str, arguments))} && exec "$@"'
    return usable("unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh")


def usable(*prefix):
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip(f"{prefix[0]} is not allowed here")
    return prefix


def test_a_projects_uv_settings_give_their_index_and_nothing_else(install, wheels, tmp_path):
    with serving(wheels, password="Basic bWU6c2VjcmV0") as url:
        (tmp_path / "pyproject.toml").write_text(f"""
            [project]
            name = "agent"
            [tool.uv]
            constraint-dependencies = ["two>=2"]
            override-dependencies = ["one==3"]
            no-cache = true
            required-version = "==0.1.0"
            exclude-newer = "2020-01-01T00:00:00Z"
            pip = {{no-binary = [":all:"], prefix = "elsewhere"}}
            index = [{{name = "ours", url = "{url}", default = true}}]
        """)
        login = {"UV_INDEX_OURS_USERNAME": "me", "UV_INDEX_OURS_PASSWORD": "secret"}
        assert install(UV_EXCLUDE_NEWER="2020-01-01", UV_NO_CACHE="1", **login) == INSTALLED


def test_wheels_may_be_in_different_folders_of_uvs_and_pips(install, wheels, tmp_path):
    (tmp_path / "my wheels \N{GRINNING FACE}").symlink_to(wheels / "one")
    (tmp_path / "uv.toml").write_text('find-links = ["my wheels \N{GRINNING FACE}"]', "utf-8")
    assert install(PIP_FIND_LINKS=f"nowhere {wheels}/two", PIP_NO_INDEX="1") == INSTALLED


@pytest.mark.parametrize("broken", ["find-links", "extra-index-url", "index-url"])
def test_a_source_that_fails_is_passed_over_as_pip_does(
    install, index, closed_url, tmp_path, broken
):
    settings = {"index-url": index, "extra-index-url": index}
    settings[broken] = tmp_path / "missing" if broken == "find-links" else closed_url
    lines = (f"{key} = {value}\n" for key, value in settings.items())
    (tmp_path / "pip.conf").write_text("".join(["[global]\n", *lines]))
    assert install(PIP_CONFIG_FILE=f"{tmp_path}/pip.conf", PIP_INDEX_URL="") == INSTALLED


def test_each_failure_is_named_without_its_password(install, closed_url, tmp_path):
    private = closed_url.replace("//", "//me:secret@")
    message = install(PIP_FIND_LINKS=f"{tmp_path}/missing", UV_INDEX=f"ours={private}/ours")
    assert all(part in message for part in (f"{tmp_path}/missing", "/ours", "refused"))
    assert "secret" not in message


def test_an_authority_that_pip_trusts_is_trusted(install, wheels, tmp_path):
    authority = make_certificates(tmp_path / "ours", "127.0.0.1")["ca"]
    other = {"SSL_CERT_FILE": str(make_certificates(tmp_path / "other", "127.0.0.1")["ca"])}
    (store := tmp_path / "store").mkdir()
    (store / "ca-certificates.crt").write_bytes(authority.read_bytes())
    with serving(wheels, tmp_path / "ours/server.pem") as url:

        def into(name, *prefix, **variables):
            folder = str(tmp_path / "cache" / name)
            return install(*prefix, PIP_INDEX_URL=url, REPLAYSVC_ENGINE_DIR=folder, **variables)

        assert "invalid peer certificate" in into("untrusted")
        assert into("pip", PIP_CERT=str(authority), **other) == INSTALLED
        assert into("requests", REQUESTS_CA_BUNDLE=str(authority)) == INSTALLED
        assert into("system", *after_mounting("--bind", store, "/etc/ssl/certs")) == INSTALLED


def test_a_noexec_folder_is_named_before_and_after_an_install(install, index, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    noexec = after_mounting("--bind", "-o", "noexec", cache, cache)
    assert "is mounted noexec" in install(*noexec, PIP_INDEX_URL=index)
    assert not list(cache.iterdir())
    assert install(PIP_INDEX_URL=index) == INSTALLED
    assert "is mounted noexec" in install(*noexec)


def test_in_a_user_namespace_the_systems_folders_are_trusted(tmp_path):
    if os.geteuid():
        pytest.skip("giving files away needs root")
    # There, files of any other user have the same owner as the system's.
    for name, owner, mode in [
        ("", 4321, 0o755),
        ("home", 4321, 0o755),
        ("home/me", 0, 0o755),
        ("tmp", 4321, 0o1777),
        ("tmp/mine", 0, 0o755),
        ("tmp/theirs", 4322, 0o755),
    ]:
        (path := tmp_path / "root" / name).mkdir()
        os.chown(path, owner, owner)
        path.chmod(mode)
    code = f"""
import os, runpy
check = runpy.run_path({permissions.__file__!r})["writable_by_others"]
os.chroot({str(tmp_path / "root")!r})
print(*map(check, ["/home/me", "/tmp/mine/engine", "/tmp/theirs/engine"]), sep="\\n")
"""
    command = [*usable("unshare", "--map-root-user"), sys.executable, "-c", code]
    problems = subprocess.check_output(command, text=True).splitlines()
    assert problems == ["None", "None", "/tmp/theirs belongs to user 65534"]


def test_an_acl_that_lets_another_write_is_found(tmp_path):
    def allow(tag, bits, mask):
        entries = [(0x01, 7, -1), (0x04, 5, -1), (tag, bits, 4321), (0x10, mask, -1), (0x20, 5, -1)]
        packed = (struct.pack("<HHi", *entry) for entry in sorted(entries))
        os.setxattr(tmp_path, "system.posix_acl_access", struct.pack("<I", 2) + b"".join(packed))
        return permissions.writable_by_others(tmp_path / "engine")

    user, group = 0x02, 0x08
    try:
        assert allow(user, 7, mask=5) is None
    except OSError:
        pytest.skip("this file system has no ACLs")
    assert allow(user, 5, mask=7) is None
    assert allow(user, 7, mask=7) == f"an ACL lets user 4321 write to {tmp_path}"
    assert allow(group, 7, mask=7) == f"an ACL lets group 4321 write to {tmp_path}"

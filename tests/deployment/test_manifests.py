"""The Compose files and the Kubernetes manifests, as far as they can be checked without running."""

import json
import os
from pathlib import Path

import pytest
import yaml

from tests.deployment.tools import DOCKER, ROOT, run, tool

MANIFESTS = {
    manifest["kind"]: manifest
    for manifest in yaml.safe_load_all((DOCKER / "kubernetes/replaysvc.yaml").read_text())
}


def compose(*files):
    if run(tool("docker-compose"), "version", "--short").startswith("1."):
        pytest.skip("the files need Compose 2.24 or later")
    flags = [f"--file={DOCKER / name}" for name in files]
    command = [tool("docker-compose"), *flags, "config", "--format=json"]
    return json.loads(run(*command, env={"PATH": os.environ["PATH"]}))


def published(project):
    ports = (port for service in project["services"].values() for port in service.get("ports", ()))
    return {(port["host_ip"], port["target"]) for port in ports}


def mounted(project):
    mounts = (m for service in project["services"].values() for m in service.get("volumes", ()))
    return {Path(mount["source"]) for mount in mounts if mount["type"] == "bind"}


def targets(project):
    return yaml.safe_load(project["configs"]["targets"]["content"])[0]["targets"]


def test_compose_publishes_on_loopback_only():
    project = compose("compose.yaml")
    assert published(project) == {("127.0.0.1", port) for port in (8000, 8001, 9090)}
    assert all(path.is_file() for path in mounted(project))
    assert targets(project) == ["server:8001"]


def test_compose_with_tls_leaves_only_the_proxy_in_front_of_the_server():
    project = compose("compose.yaml", "compose.tls.yaml")
    services = project["services"]
    assert published(project) == {("127.0.0.1", port) for port in (8443, 9090)}
    assert services["server"]["environment"]["REPLAYSVC_LISTEN"] == "loopback"
    for name in ("server", "proxy", "prometheus"):
        assert services[name]["network_mode"] == "service:network"
    assert targets(project) == ["127.0.0.1:8001"]
    keys = {path for path in mounted(project) if path.parent.name == "certificates"}
    assert {path.name for path in keys} == {"server.pem", "ca.pem"}
    assert all(path.is_file() for path in mounted(project) - keys)


@pytest.mark.parametrize("kind", ["Service", "StatefulSet", "NetworkPolicy"])
def test_kubernetes_manifests_fit_the_schema(kind):
    validator = pytest.importorskip("kubernetes_validate")
    validator.validate(MANIFESTS[kind], "1.34", strict=True)
    with pytest.raises(validator.ValidationError):
        validator.validate(MANIFESTS[kind] | {"spec": {"misspelt": 1}}, "1.34", strict=True)


def test_kubernetes_manifests_agree_with_each_other_and_with_the_image():
    service, shards, policy = (
        MANIFESTS[kind]["spec"] for kind in ("Service", "StatefulSet", "NetworkPolicy")
    )
    labels, pod = shards["template"]["metadata"]["labels"], shards["template"]["spec"]
    assert service["selector"] == policy["podSelector"]["matchLabels"] == labels
    assert shards["serviceName"] == MANIFESTS["Service"]["metadata"]["name"]
    (container,) = pod["containers"]
    dockerfile = (DOCKER / "Dockerfile").read_text()
    assert "EXPOSE " + " ".join(str(p["containerPort"]) for p in container["ports"]) in dockerfile
    assert f":{pod['securityContext']['fsGroup']}\n" in dockerfile
    mounts = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert f"REPLAYSVC_DATA_DIR={mounts['data']} " in dockerfile
    assert f"REPLAYSVC_CONFIG={mounts['config']}/replay.yaml " in dockerfile


def test_the_image_holds_the_versions_that_the_tests_run_on():
    def pins(name):
        return set((ROOT / "requirements" / name).read_text().split())

    assert pins("image.txt") < pins("server.txt"), "run `make pins`"
    assert not any(pin.startswith(("tensorflow", "dm-reverb")) for pin in pins("image.txt"))


def test_a_clone_with_autocrlf_has_the_same_bytes(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    for setting in ("true", "false"):
        options = ["-C", ROOT, "-c", f"core.autocrlf={setting}"]
        run("git", *options, "checkout-index", "--all", f"--prefix={tmp_path / setting}/")
    assert (tmp_path / "true/docker/healthcheck").read_bytes().split(b"\n")[0].endswith(b"3.11")
    run("diff", "--recursive", "--brief", tmp_path / "true", tmp_path / "false")

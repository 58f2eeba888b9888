"""deploy/kubernetes.yaml and the Dockerfile agree with Kubernetes, the command and the pins."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from afdserve import cli
from afdserve.backends import devices
from afdserve.backends.devices import Accelerators
from afdserve.cli import serve as serve_command
from afdserve.launch import ffn, serve
from afdserve.launch.checkpoint import Checkpoint

ROOT = Path(__file__).parents[2]
MANIFEST = ROOT / "deploy/kubernetes.yaml"
DOCUMENTS = list(yaml.safe_load_all(MANIFEST.read_text()))
VALIDATOR = "kubernetes-validate==1.37.0"


def of_kind(kind):
    return {x["metadata"]["name"]: x for x in DOCUMENTS if x["kind"] == kind}


PODS = {name: x["spec"]["template"] for name, x in of_kind("Deployment").items()}


def container(name):
    (only,) = PODS[name]["spec"]["containers"]
    return only


def http_port(name):
    return {port["name"]: port["containerPort"] for port in container(name)["ports"]}["http"]


@pytest.fixture
def started(monkeypatch, tmp_path):
    """`started(name)` is what that pod's command would start, on one GPU."""
    calls = []
    for name, text in of_kind("ConfigMap")["afd"]["data"].items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(devices, "find_accelerators", lambda: Accelerators("gpu", 1))
    monkeypatch.setattr(serve_command, "read_checkpoint", lambda model, flags: Checkpoint(model))
    for module, function in ((serve, "serve"), (ffn, "run_ffn_rank")):
        monkeypatch.setattr(module, function, lambda *given: calls.append(given) or sys.exit())

    def start(name):
        with pytest.raises(SystemExit):
            cli.main([word.replace("/etc/afd", str(tmp_path)) for word in container(name)["args"]])
        return calls.pop()

    return start


def test_each_endpoint_is_a_headless_service_in_front_of_that_shards_ranks(started):
    (attention,) = started("afd-attention")
    assert attention.ffn == {} and attention.http == ("0.0.0.0", http_port("afd-attention"))
    endpoints = attention.config.endpoints()
    assert len(endpoints) == len(PODS) - 1
    for shard, (host, port) in enumerate(endpoints):
        service = of_kind("Service")[host]["spec"]
        (name,) = [x for x, pod in PODS.items() if pod["metadata"]["labels"] == service["selector"]]
        config, rank, _, health, arguments = started(name)
        assert service["clusterIP"] == "None" and arguments == [attention.model]
        assert (rank, config.num_ffn_ranks, health) == (shard, len(endpoints), http_port(name))
        assert config.bind_endpoint(rank) == ("0.0.0.0", port)


@pytest.mark.parametrize("name", PODS)
def test_every_pod_has_the_model_cache_and_asks_for_what_it_uses(name):
    own, volumes = container(name), {x["name"]: x for x in PODS[name]["spec"]["volumes"]}
    mounted = {mount["mountPath"]: volumes[mount["name"]] for mount in own["volumeMounts"]}
    variables = {variable["name"]: variable.get("value") for variable in own["env"]}
    claim = mounted[variables["HF_HOME"]]["persistentVolumeClaim"]["claimName"]
    assert of_kind("PersistentVolumeClaim")[claim]["spec"]["accessModes"] == ["ReadWriteMany"]
    assert mounted["/etc/afd"]["configMap"]["name"] == "afd" and "AFD_TOKEN" in variables
    assert own["resources"]["requests"].keys() == {"cpu", "memory", "ephemeral-storage"}
    assert "cpu" not in own["resources"]["limits"]


def test_a_lost_shard_takes_attention_out_of_service_and_does_not_restart_it():
    probes = container("afd-attention")
    assert probes["readinessProbe"]["httpGet"]["path"] == "/afd/ready"
    assert probes["livenessProbe"]["httpGet"]["path"] == "/health"


def test_the_images_toolkit_is_the_version_that_torch_is_built_with():
    (pinned,) = re.findall(r"^cuda-toolkit==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
    source = f"nvidia/cuda:{pinned}-devel-\\S+ /usr/local/cuda-{pinned.rpartition('.')[0]} "
    assert re.search(source, (ROOT / "Dockerfile").read_text())


@pytest.mark.slow
def test_the_manifest_is_valid_by_kubernetes_own_schemas(tmp_path):
    def validate(path):
        uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
        command = [uv, "tool", "run", "--python", sys.executable, VALIDATOR, "--strict", path]
        return subprocess.run(command, capture_output=True, text=True)

    done = validate(MANIFEST)
    assert done.returncode == 0 and done.stdout.count("passed for") == len(DOCUMENTS), done
    misspelt = tmp_path / "misspelt.yaml"
    misspelt.write_text(MANIFEST.read_text().replace("readinessProbe", "readynessProbe"))
    assert validate(misspelt).returncode != 0

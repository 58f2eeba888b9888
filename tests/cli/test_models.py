"""What is found out about a model, and downloaded, before any rank starts."""

import codecs
import hashlib
import json
import subprocess
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from huggingface_hub import HfApi, constants, hf_hub_url

from afdserve.errors import ConfigError
from afdserve.launch.checkpoint import read_checkpoint
from afdserve.launch.hub import HubModel
from afdserve.launch.weight_files import INDEX
from afdserve.ports import free_ports
from tests.cli.conftest import CONFIG

COMMIT = "c" * 40
SHARDS = [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
TEXT = json.dumps(CONFIG, indent=2)
BNB = {"quantization_config": {"quant_method": "bitsandbytes"}}


@pytest.fixture
def sharded(model):
    weights = (model / "model.safetensors").rename(model / SHARDS[0]).read_bytes()
    (model / SHARDS[1]).write_bytes(weights)
    (model / INDEX).write_text(json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))}))
    return model


@pytest.fixture
def hub(sharded, monkeypatch):
    """A hub whose one model, `a/b`, is that folder. `sent` lists the files that it has sent."""
    state = SimpleNamespace(sent=[], gated=False, sized=True)
    (sharded / "original.safetensors").write_bytes(b"not in the index")

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, status, body = self.path.partition("?")[0], 404, b""
            if path == "/api/models/a/b":
                files = [
                    {"rfilename": x.name, "size": x.stat().st_size if state.sized else None}
                    for x in sharded.iterdir()
                ]
                status, body = 200, json.dumps({"id": "a/b", "siblings": files}).encode()
            elif path.startswith("/a/b/resolve/"):
                file = sharded / path.rpartition("/")[2]
                status, body = (403, b"") if state.gated else (200, file.read_bytes())
                state.sent += [file.name] * (self.command == "GET")
            self.send_response(status)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha1(path.rpartition("/")[2].encode()).hexdigest())
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        assert hf_hub_url("a/b", "x").startswith(url) and HfApi().endpoint == url
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield state
        server.shutdown()


def write_config(model, **config):
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("command", ["serve", "ffn"])
@pytest.mark.parametrize(
    ("config", "flags", "complaint"),
    [
        (CONFIG, "--ffn 17", "--ffn 17 is more than the model's 16 experts"),
        ({"text_config": {"n_routed_experts": 4}}, "--ffn 5", "model's 4 experts"),
        (CONFIG, '--ffn 3 --hf-overrides {"num_experts":2}', "model's 2 experts"),
        (CONFIG, "--hf-overrides [1]", "--hf-overrides is not a JSON object"),
        ({"hidden_size": 64, "num_experts": 0}, "", "M is a dense model"),
        ({"text_config": {"hidden_size": 64}}, "", "M is a dense model"),
        ({**CONFIG, "num_experts": "16"}, "", 'num_experts is the text "16" in M/config.json'),
        ({**CONFIG, "rms_norm_eps": "1e-06"}, "", 'rms_norm_eps is the text "1e-06"'),
        ({**CONFIG, "num_experts": 16.0}, "", "num_experts is 16.0 in M/config.json"),
        ({**CONFIG, **BNB}, "", "stored as bitsandbytes"),
    ],
)
def test_what_the_config_shows_is_refused(model, refusal, command, config, flags, complaint):
    write_config(model, **config)
    assert complaint in refusal(f"{command} M {flags}")


@pytest.mark.parametrize(
    ("config", "flags"),
    [
        ({"text_config": {"model_type": "mixtral"}}, ""),
        ({"hidden_size": 64, "block_configs": [{"n_routed_experts": 8}]}, ""),
        ({"hidden_size": 64, "moe_num_experts": [8, 8]}, ""),
        ({"hidden_size": 64}, "--hf-overrides.num_experts 8"),
        ({"hidden_size": 64}, "--hf-config-path other"),
    ],
)
def test_what_it_leaves_open_is_left_to_vllm(model, plan, config, flags):
    write_config(model, **config)
    assert len(plan(f"--ffn 2 {flags}", gpus=3).ffn) == 2


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (codecs.BOM_UTF8 + TEXT.encode(), "starts with a byte-order mark"),
        (TEXT.encode("utf-16"), "is in utf-16"),
        (TEXT[:-2].encode(), "it is not JSON"),
        (b"<html>\xff", "it is not JSON"),
        (b"[]", "it is not a JSON object"),
    ],
)
def test_json_that_vllm_cannot_read_is_named(model, refusal, name, content, complaint):
    (model / name).write_bytes(content)
    error = refusal("serve M")
    assert f"M/{name}" in error and complaint in error


def test_line_ends_change_nothing(model):
    (model / "config.json").write_text(TEXT, newline="\r\n")
    assert read_checkpoint("M").config == CONFIG


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("./absent", "does not exist"),
        ("models/x/y", "does not exist"),
        (".", "has no config.json"),
        ("M/config.json", "is a file"),
        ("a/b:Q4_K_M", "stored as GGUF"),
        ("a/b", "a/b is not on this host"),
    ],
)
def test_a_name_that_is_no_model(refusal, name, complaint):
    assert complaint in refusal(f"serve {name}")


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lambda whole: whole[:-1], "is cut short"),
        (lambda whole: whole[:20], "is cut short"),
        (lambda whole: b"", "is cut short"),
        (lambda whole: whole.replace(b"[250]", b"[251]"), "or damaged"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (None, "is missing"),
    ],
)
def test_a_damaged_weight_file_is_named(sharded, refusal, damage, complaint):
    file = sharded / SHARDS[1]
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    port = free_ports(2)
    error = refusal(f"serve M --port {port} --afd-port {port + 1}")
    assert f"M/{SHARDS[1]} " in error and complaint in error


def test_missing_weights_are_found_without_an_index_too(sharded, refusal, plan):
    for name in (INDEX, SHARDS[1]):
        (sharded / name).unlink()
    assert "has 1 of its 2 weight files" in refusal("serve M")
    (sharded / SHARDS[0]).unlink()
    assert "M has no weights" in refusal("serve M")
    assert plan("--load-format dummy").checkpoint.fetch().name == "M"
    with zipfile.ZipFile(sharded / "pytorch_model.bin", "w") as archive:
        archive.writestr("data", bytes(100))
    assert read_checkpoint("M").fetch().name == "M"
    (sharded / "pytorch_model.bin").write_bytes((sharded / "pytorch_model.bin").read_bytes()[:99])
    with pytest.raises(ConfigError, match=r"pytorch_model\.bin is cut short"):
        read_checkpoint("M").fetch()


@pytest.mark.parametrize("sized", [True, False])
def test_weights_are_downloaded_once_with_one_bar(hub, capsys, monkeypatch, sized):
    hub.sized = sized
    folder = read_checkpoint("a/b").fetch()
    assert sorted(hub.sent) == sorted(["config.json", INDEX, *SHARDS])
    (bar,) = capsys.readouterr().err.strip("\r\n").split("\n")
    total = f"{sum((folder / name).stat().st_size for name in SHARDS) / 1000:.2f}k"
    assert "Downloading a/b: 100%" in bar and f" {total}/{total} " in bar
    assert read_checkpoint("a/b").fetch() == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_checkpoint("a/b").fetch() == folder
    assert len(hub.sent) == 4 and capsys.readouterr().err == ""


def test_the_download_goes_where_vllm_will_look(hub, tmp_path):
    folder = read_checkpoint("a/b", [f"--download_dir={tmp_path}"]).fetch()
    assert folder == tmp_path / "models--a--b/snapshots" / COMMIT


def test_refusals_come_before_the_weights_are_downloaded(hub, refusal):
    assert "16 experts" in refusal("serve a/b --ffn 17")
    assert "the hub answers 404" in refusal("serve a/typo")
    assert "a/b at revision v9 is not" in refusal("serve a/b --revision v9")
    assert sorted(hub.sent) == ["config.json", INDEX]


def test_a_gated_model_asks_for_a_token(hub, refusal):
    hub.gated = True
    assert "answers 403 for it. Check your access (HF_TOKEN)" in refusal("serve a/b")


def test_a_refusal_imports_neither_torch_nor_vllm():
    script = (
        "import sys; from afdserve import cli; import afdserve.launch.hub;"
        "print(cli.main(['serve', 'M', '--ffn', '17']), {'torch', 'vllm'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2 set()\n" and "16 experts" in done.stderr


def test_an_index_without_its_files_yields_to_pickled_weights(sharded):
    for path in sharded.glob("*.safetensors"):
        path.unlink()
    (sharded / "pytorch_model.bin").write_bytes(b"weights")
    assert list(read_checkpoint(str(sharded)).weights) == ["pytorch_model.bin"]


def test_a_cached_model_in_mistrals_format_is_found(tmp_path):
    snapshot = tmp_path / "models--a--b/snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (snapshot / "params.json").write_text("{}")
    flags = ["--download-dir", str(tmp_path), "--revision", snapshot.name]
    assert HubModel("a/b", flags).cached() == snapshot

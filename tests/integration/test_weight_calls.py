"""A server that has refused a call on its weights goes on as it was."""

import json
import urllib.error
import urllib.request

import pytest

from tests.integration.servers import SMALL, Servers


def post(servers, path, **body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(servers.url + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=120) as reply:
        return json.load(reply)


@pytest.mark.engine
@pytest.mark.slow
def test_tensor_parallel_workers_stay_in_step_after_refusals(checkpoint, monkeypatch):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    model, other = checkpoint("qwen3_moe"), checkpoint("qwen3_moe", swap_expert=True)
    calls = {
        "reload_weights": ("/collective_rpc", {"kwargs": {"weights_path": str(other)}}),
        "load_model": ("/collective_rpc", {}),
        "sleep": ("/sleep", {}),
    }
    with Servers() as servers:
        servers.afd_serve(model, *SMALL, "--attention", "2", "--tensor-parallel-size", "2")
        for method, (path, body) in calls.items():
            with pytest.raises(urllib.error.HTTPError):
                post(servers, path, method=method, **body)
            servers.wait(lambda method=method: servers.logged(f"{method} is refused"))
        assert post(servers, "/collective_rpc", method="check_health")["results"] == [None, None]
        servers.assert_matches_transformers(model)

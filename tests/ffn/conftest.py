import pytest

from afdserve.ffn.choice import PLAIN


@pytest.fixture(params=["compiled", "plain"])
def each_loop(request, monkeypatch):
    monkeypatch.setenv(PLAIN, str(int(request.param == "plain")))
    return request.param

"""What a user of another vLLM version is told."""

import logging
from types import SimpleNamespace

import pytest

from afdserve.errors import ConfigError
from afdserve.vllm_plugin import compat


@pytest.mark.parametrize(("installed", "warnings"), [("0.99.0", 1), ("0.35.0+cu130", 0)])
def test_an_untested_version_gets_one_warning(monkeypatch, installed, warnings):
    seen = []
    monkeypatch.setattr(compat, "version", lambda name: installed)
    monkeypatch.setattr(compat.log, "warning", lambda text, *values: seen.append(text % values))
    compat.check_version.cache_clear()
    compat.check_version()
    compat.check_version()
    compat.check_version.cache_clear()
    assert len(seen) == warnings
    assert all(installed in text and "0.26.0 and 0.35.0" in text for text in seen)


@pytest.mark.parametrize("shim", [compat.wrap, compat.replace])
def test_a_missing_hook_is_named(shim):
    with pytest.raises(ConfigError, match=r"has no logging\.no_such_hook, .* Install vllm=="):
        shim(logging, "no_such_hook", print)


def test_wrapping_twice_wraps_once():
    owner = SimpleNamespace(double=lambda value: 2 * value)

    def plus_one(original, value):
        return original(value) + 1

    compat.wrap(owner, "double", plus_one)
    compat.wrap(owner, "double", plus_one)
    assert owner.double(5) == 11

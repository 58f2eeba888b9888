"""Building C on first use."""

import pytest

from afdserve.backends import compiler
from afdserve.backends.compiler import NATIVE, BuildError, load


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path := tmp_path / "one.c").write_text("int number(void) { return NUMBER; }")
    return path


def test_each_set_of_flags_is_built_once(source):
    assert [load(source, [f"-DNUMBER={x}"]).number() for x in (1, 2, 1)] == [1, 2, 1]
    assert len(list(source.parent.glob("cache/afdserve/*"))) == 2


def test_only_native_code_is_built_again_for_another_cpu(source, monkeypatch):
    for features in ({"avx2"}, {"avx512f"}):
        monkeypatch.setattr(compiler, "cpu_features", features.copy)
        assert [load(source, ["-DNUMBER=1", *x]).number() for x in ([], [NATIVE])] == [1, 1]
    assert len(list(source.parent.glob("cache/afdserve/*"))) == 3


def test_a_cache_that_cannot_be_written_is_done_without(source):
    source.with_name("cache").write_text("a file")
    assert load(source, ["-DNUMBER=3"]).number() == 3


def test_a_failure_carries_the_compilers_words(source):
    with pytest.raises(BuildError, match="NUMBER"):
        load(source, [])

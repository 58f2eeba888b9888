import pytest
import torch
from safetensors.torch import save_file

from afdserve.errors import ConfigError
from afdserve.exchange.control.fingerprint import fingerprint


def tensors():
    draw = torch.Generator().manual_seed(0)
    return {"experts": torch.randn(9, 64, 64, generator=draw), "norm": torch.ones(8)}


def saved(path, content):
    save_file(content, path)
    return path


def test_path_and_division_into_files_do_not_matter(tmp_path):
    whole = saved(tmp_path / "model.safetensors", tensors())
    parts = [saved(tmp_path / f"{name}.safetensors", {name: t}) for name, t in tensors().items()]
    assert fingerprint([whole]) == fingerprint(parts) == fingerprint(parts[::-1])


@pytest.mark.parametrize(("name", "index"), [("experts", 2), ("experts", 7), ("norm", 5)])
def test_other_weights_at_the_same_path_differ(tmp_path, name, index):
    path, content = tmp_path / "model.safetensors", tensors()
    before = fingerprint([saved(path, content)])
    content[name][index] *= 1.01
    assert fingerprint([saved(path, content)]) != before


def test_other_formats_are_sampled_as_bytes(tmp_path):
    path, prints = tmp_path / "model.bin", set()
    for fill in (b"a", b"b"):
        path.write_bytes(fill * 5000)
        prints.add(fingerprint([path]))
    assert len(prints) == 2


@pytest.mark.parametrize("keep", [0, 20, 2000])
def test_a_cut_off_download_is_named(tmp_path, keep):
    path = saved(tmp_path / "model.safetensors", tensors())
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ConfigError, match="Download it again"):
        fingerprint([path])

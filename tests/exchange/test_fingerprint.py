import os
import threading

import msgspec
import pytest
import torch
from safetensors.torch import save_file

from afdserve.errors import ConfigError, Refused
from afdserve.exchange.control import fingerprint as module
from afdserve.exchange.control.fingerprint import Held, fingerprint
from afdserve.exchange.control.handshake import check_identity
from tests.toy import IDENTITY

HELD = Held(("language_model.layers.1.mlp.experts",), experts=3, least_bytes=3 * 64 * 64)
LAYOUTS = {
    "one by one": {
        **{f"mlp.experts.{n}.up_proj.weight": (64, 64) for n in range(3)},
        "mlp.experts.2.up_proj.input_scale": (1,),
    },
    "stacked": {"mlp.experts.gate_up_proj": (3, 64, 64), "mlp.experts.down_proj_bias": (3, 4096)},
    "by another name": {"moe.up.weight": (3, 64, 64), "moe.up.weight_scale": (3, 1024)},
}
OTHERS = {
    "model.embed_tokens.weight": (99, 64),
    "model.layers.1.self_attn.q_proj.weight": (64, 64),
    "model.layers.1.linear_attn.conv1d.weight": (64, 1, 4),
    "model.layers.1.mlp.gate.weight": (3, 64),
    "model.layers.1.moe.router.weight": (3, 64),
    "model.layers.1.mlp.experts.e_score_correction_bias": (3,),
    "model.layers.1.mlp.shared_experts.up_proj.weight": (64, 64),
}
DRAFTS = {
    "model.layers.2.mlp.experts.up_proj": (3, 64, 64),
    "mtp.layers.1.mlp.experts.up_proj": (3, 64, 64),
}


def tensors(layout="stacked"):
    draw = torch.Generator().manual_seed(0)
    shapes = {f"model.layers.1.{name}": shape for name, shape in LAYOUTS[layout].items()}
    return {name: torch.randn(x, generator=draw) for name, x in (shapes | OTHERS | DRAFTS).items()}


def saved(path, content):
    save_file(content, path)
    return path


@pytest.fixture
def of(tmp_path):
    def of(content, held=HELD):
        return fingerprint([saved(tmp_path / "model.safetensors", content)], held, tmp_path / "c")

    return of


def noticed(of, content, held=HELD):
    """The tensors in which a change to the last row shows."""
    before, names = of(content, held), set()
    for name, tensor in content.items():
        changed = tensor.clone()
        changed[-1] *= 1.01
        names |= {name} if of({**content, name: changed}, held) != before else set()
    return names


@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_covers_the_held_experts_and_nothing_else(of, layout):
    content = tensors(layout)
    assert noticed(of, content) == set(content) - {*OTHERS, *DRAFTS}
    assert of(content) == of({name: x for name, x in content.items() if name not in DRAFTS})


def test_a_served_drafts_experts_count(of):
    assert noticed(of, tensors(), HELD._replace(with_draft=True)) == set(tensors()) - set(OTHERS)


def test_where_the_experts_are_not_recognised_everything_counts(of):
    content = {f"model.layers.1.ffn.{n}.weight": torch.ones(64, 64) for n in range(3)}
    content["norm"] = torch.ones(8)
    assert noticed(of, content) == set(content)


@pytest.mark.parametrize("name", LAYOUTS["stacked"])
def test_swapped_experts_differ(of, name):
    content, name = tensors(), f"model.layers.1.{name}"
    assert of({**content, name: content[name][[1, 0, 2]]}) != of(content)


def test_path_and_division_into_files_do_not_matter(of, tmp_path):
    parts = [saved(tmp_path / f"{name}.safetensors", {name: t}) for name, t in tensors().items()]
    assert of(tensors()) == fingerprint(parts, HELD, tmp_path)


def test_other_formats_are_sampled_as_bytes(tmp_path):
    path, prints = tmp_path / "model.bin", set()
    for fill in (b"a", b"b"):
        path.write_bytes(fill * 50_000)
        prints.add(fingerprint([path], HELD, tmp_path))
    assert len(prints) == 2


def test_reads_run_at_the_same_time(of, monkeypatch):
    together, sample = threading.Barrier(6, timeout=20), module._sample
    before = of(tensors())
    monkeypatch.setattr(module, "_sample", lambda *at: (together.wait(), sample(*at))[1])
    assert of(tensors()) == before


def test_the_result_is_kept_until_a_file_changes(of, tmp_path, monkeypatch):
    path, content = tmp_path / "model.safetensors", tensors()
    before = of(content)
    assert not (tmp_path / "c").exists(), "a file that has only just changed is not trusted"
    monkeypatch.setattr(module, "SETTLED_S", -1)
    assert fingerprint([path], HELD, path / "unwritable") == before
    fingerprint([path], HELD, tmp_path / "c")
    with monkeypatch.context() as patch:
        patch.delattr(module, "_read")
        assert fingerprint([path], HELD, tmp_path / "c") == before
    was = path.stat()
    while path.stat().st_ctime_ns == was.st_ctime_ns:
        saved(path, {name: -tensor for name, tensor in content.items()})
        os.utime(path, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert fingerprint([path], HELD, tmp_path / "c") != before


@pytest.mark.parametrize("keep", [0, 20, 2000, None])
def test_a_cut_off_or_missing_file_is_named(tmp_path, keep):
    path = saved(tmp_path / "model.safetensors", tensors())
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(ConfigError, match=r"model\.safetensors"):
        fingerprint([path], HELD, tmp_path)


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"checkpoint": "x"}, "checkpoint differs: attention has x, the FFN rank has toy."),
        (
            {"layers": ("a", "x", "c")},
            "expert layer 1 differs: attention has x, the FFN rank has b",
        ),
        (
            {"checkpoint": "x", "settings": (("swiglu_limit", "7"),)},
            "swiglu_limit differs: attention has 7, the FFN rank has None.",
        ),
    ],
)
def test_a_refusal_names_the_field_and_both_sides(change, line):
    with pytest.raises(Refused, match=f"^{line}[^\n]*$"):
        check_identity(msgspec.structs.replace(IDENTITY, **change), IDENTITY)

"""`--config FILE` means what the same flags would."""

import argparse
from pathlib import Path

import pytest

from afdserve.cli.config_file import ONE_WAY_SWITCHES, expand_config
from tests.cli.conftest import settings, value

FILE = """\
# Größe
port: 9000
tensor_parallel_size: 2
ffn: 2
ffn-endpoints: [a:1, b:2]
async: true
enable-dbo: false
enable-prefix-caching: false
served-model-name: [x, 3.10]
revision: 0123
seed:
additional-config:
  afd: {recovery_timeout_s: 5}
"""
FLAGS = (
    "--port 9000 -tp 2 --ffn 2 --ffn-endpoints a:1,b:2 --async --no-enable-prefix-caching "
    "--served-model-name x 3.10 --revision 0123 "
    '--additional-config {"afd":{"recovery_timeout_s":5}}'
)
QUOTED = FILE.replace("9000", '"9000"').replace("true", "'True'").replace("false", '"false"')


@pytest.mark.parametrize(
    "content",
    [
        FILE.encode(),
        FILE.encode("utf-8-sig"),
        FILE.replace("\n", "\r\n").encode("utf-16"),
        FILE.replace("\n", "  \r\n").encode(),
        QUOTED.encode(),
        f"---\n{FILE.replace('true', 'yes').replace('ffn:', '--ffn:')}".encode(),
    ],
    ids=["clean", "mark", "utf-16", "crlf", "quoted", "other spellings"],
)
def test_a_file_gives_the_deployment_that_its_flags_give(plan, content):
    Path("flags.yaml").write_bytes(content)
    assert plan("--config flags.yaml") == plan(FLAGS)


def test_the_command_line_wins_wherever_it_stands(plan):
    Path("f.yaml").write_text(FILE.replace("dbo: false", "dbo: true") + "model: other\n")
    deployment = plan("--port 9001 -tp 1 --config=f.yaml --revision v2 --no-enable-dbo")
    attention = deployment.attention
    assert (deployment.model, deployment.http.port) == ("M", 9001)
    assert value(attention, "--tensor-parallel-size") == "1" and not settings(attention).enable_dbo
    assert value(attention, "--revision") == "v2" and "0123" not in attention.command


def test_the_file_may_name_the_model(plan):
    Path("f.yaml").write_text("dtype: half\nmodel: M\n")
    assert plan(["serve", "--config", "f.yaml"]) == plan("--dtype half")


def test_dotted_keys_add_to_those_of_the_command_line():
    Path("f.yaml").write_text("compilation_config.cudagraph_mode: NONE\n")
    assert expand_config(["M", "--config", "f.yaml", "--compilation-config.mode", "0"]) == [
        "M", "--compilation-config.cudagraph_mode", "NONE", "--compilation-config.mode", "0",
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "Cannot read f.yaml: No such file"),
        (b"model: M\n\tport: 1\n", "Line 2 of f.yaml is not YAML"),
        ("model: M # Größe".encode("cp1252"), "f.yaml is not YAML in UTF-8"),
        (b"--port 9000", "must give flags as keys"),
        (b"port: 9000", "Name the model"),
        (b"model: M\nconfig: g.yaml", "names another config file"),
        (b"model: M\nport: eighty", "'eighty' is not a number"),
        (b"model: M\nuds: api.sock", "Use --host and --port"),
    ],
)
def test_mistakes_are_named(refusal, content, complaint):
    if content is not None:
        Path("f.yaml").write_bytes(content)
    assert complaint in refusal("serve --config f.yaml")


@pytest.mark.slow
def test_every_other_switch_of_vllms_has_its_opposite():
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from afdserve.vllm_plugin.compat import moved

    actions = moved.serve_parser(FlexibleArgumentParser())._actions
    one_way = [x for x in actions if isinstance(x, argparse._StoreConstAction)]
    assert {x.option_strings[0] for x in one_way} | {"--async", "--enable-dbo"} == {
        *ONE_WAY_SWITCHES
    }

"""Every choice that the installed vLLM offers has one class, and refusals come in one line."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from vllm import envs
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import LoadFormats
from vllm.utils.argparse_utils import FlexibleArgumentParser

from afdserve.errors import ConfigError
from afdserve.vllm_plugin import choices
from afdserve.vllm_plugin.choices import fields, passed, refused
from afdserve.vllm_plugin.compat import moved
from afdserve.vllm_plugin.devices import support_for

BY_VALUE = ("convert", "distributed_executor_backend", "model_impl", "runner")
CHOOSES_CODE = (
    "USE_|BACKEND|RUNNER|KERNEL|MOE|EXPERT|MARLIN|HUMMING|INVARIANT|_DP_|FORMAT|MULTIPROC"
)
OTHER_HARDWARE = "ROCM|XPU|XLA|TPU_"


@pytest.fixture(scope="module")
def parser():
    return moved.serve_parser(FlexibleArgumentParser())


def test_every_choice_has_a_class(parser):
    actions = {action.dest: action for action in parser._actions}
    offered = {*actions, *(f"load_format={name}" for name in LoadFormats.__args__)}
    for name in BY_VALUE:
        values = actions[name].choices or re.findall(r"\w+", str(actions[name].metavar))
        offered |= {f"{name}={value}" for value in values}
    for name in envs.environment_variables:
        if re.search(CHOOSES_CODE, name) and not re.search(OTHER_HARDWARE, name):
            offered.add(name)
    assert {"dtype", "runner=pooling", "load_format=pt", "VLLM_BATCH_INVARIANT"} <= offered
    known = {form for choice in choices.classified() for form in (choice, choice.split("=")[0])}
    assert {choice for choice in offered - known if not choice.endswith("=auto")} == set()


def test_no_choice_has_two_classes():
    assert [choice for choice, count in Counter(choices.classified()).items() if count > 1] == []


def test_vllms_own_spellings_are_not_taken_for_mistakes(parser):
    choices._refuse_misspelt([*parser._option_string_actions, "--max-model", "--a-plugins-flag"])
    assert set(parser._option_string_actions["--dtype"].choices) == set(passed.DTYPES)
    for short, name in fields.SHORT_FLAGS.items():
        assert parser._option_string_actions[f"-{short}"].dest == name


@pytest.mark.parametrize(
    ("line", "path"),
    [
        ("--cpu_offload_gb=1.5 --cpu-offload-g 2", "cpu_offload_gb"),
        ("--served-model-name a b --seed -1", "served_model_name"),
        ("--served-model-name a b --seed -1", "seed"),
        ("--enable-lora --no-enable-lora", "enable_lora"),
        ("--disable-sliding-window -q fp8", "disable_sliding_window"),
        ("-ep -q fp8", "quantization"),
        ("-sc.method ngram -sc.num_speculative_tokens=2", "speculative_config"),
        ('-sc.method mtp -sc {"model":"m"}', "speculative_config"),
        ('-cc {"backend":"eager"}', "compilation_config.backend"),
    ],
)
def test_a_command_line_is_read_as_vllm_reads_it(parser, line, path):
    expected = fields.chosen(vars(parser.parse_args(line.split())), path)
    assert fields.chosen(choices.fields_of(line.split()), path) == expected


def test_the_defaults_pass(parser):
    parsed = parser.parse_args([])
    choices.refuse_choices(vars(parsed))
    choices.refuse_choices(vars(AsyncEngineArgs.from_cli_args(parsed)))


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("--enable-eplb --dtype half", "--enable-eplb cannot"),
        ("--no-enable-eplb --enable_eplb", "--enable-eplb cannot"),
        ("-pp 2", "--pipeline-parallel-size above 1 cannot"),
        ("--load_format=tensorizer", "--load-format tensorizer cannot"),
        ("--distributed-executor-backend external_launcher", "torchrun"),
        ("--grpc", "Use `vllm serve`"),
        ('--kernel-config {"monokernel":true}', "--monokernel cannot"),
        ("--kernel-config.monokernel true", "--monokernel cannot"),
        ("--kernel-config {monokernel}", "must be JSON"),
        ('-cc {"pass_config":{"enable_sp":true}}', "pass_config.enable_sp cannot"),
        ("-cc.pass_config.fuse_gemm_comms=true -cc.mode 3", "sequence parallelism"),
        ("--pipeline-par 2", "--pipeline-parallel-size above 1 cannot"),
        ("--dtype bf16", "no --dtype bf16. Use auto, bfloat16"),
        ("--max-modle-len=8", "did you mean --max-model-len"),
        ("--ffn-replica-s 2", "did you mean --ffn-replicas"),
    ],
)
def test_a_flag_is_refused_in_one_line(line, says):
    with pytest.raises(ConfigError, match=f"^[^\n]*{says}[^\n]*$"):
        choices.refuse_flags(line.split())


@pytest.mark.parametrize(
    "line",
    [
        "--enable-eplb --no-enable-eplb",
        "-pp 1 --cpu-offload-gb 0",
        "--max-model-len -1 --seed 3",
        "--compilation-config.pass_config.enable_sp false",
    ],
)
def test_what_is_off_is_passed_on(line):
    assert choices.refuse_flags(line.split()) is None


@pytest.mark.parametrize(
    ("given", "variable", "says"),
    [
        ({"grpc": True}, "0", ["With --grpc"]),
        ({"load_format": "npcache"}, "0", ["With --load-format npcache"]),
        ({}, "1", ["With VLLM_BATCH_INVARIANT"]),
        ({"grpc": False, "load_format": "hf"}, "0", []),
    ],
)
def test_a_doubtful_choice_passes_with_one_warning(monkeypatch, given, variable, says):
    seen = []
    monkeypatch.setattr(choices.log, "warning", lambda text, *values: seen.append(text % values))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", variable)
    choices._warn.cache_clear()
    for _ in range(2):
        choices.refuse_choices(given)
        choices.warn_of_choices(given)
    assert [text.split(",")[0] for text in seen] == says


@pytest.mark.parametrize(
    "line", ["-dpb ray", "--distributed-executor-backend external_launcher", "--grpc"]
)
def test_an_ffn_host_needs_nothing_for_an_engines_flags(monkeypatch, line):
    monkeypatch.setattr(choices, "find_spec", lambda name: None)
    choices.refuse_flags(line.split(), runs_engine=False)
    with pytest.raises(ConfigError):
        choices.refuse_flags(line.split())


@pytest.mark.parametrize("names", [[], ["experts"], ["self_attn", "mlp"], ["experts.w2_weight"]])
def test_only_weights_other_than_the_experts_may_be_offloaded(names):
    check, others = support_for("cuda").check_offloading, {"self_attn", "mlp.shared_experts"}
    check(AsyncEngineArgs(cpu_offload_gb=1, cpu_offload_params=others))
    with pytest.raises(ConfigError, match="cannot offload the experts"):
        check(AsyncEngineArgs(cpu_offload_gb=1, cpu_offload_params=set(names)))


def test_the_bitsandbytes_loader_needs_only_its_package(monkeypatch):
    monkeypatch.setattr(choices, "find_spec", lambda name: name == "bitsandbytes")
    assert choices.refuse_flags(["--load-format", "bitsandbytes", "-q", "bitsandbytes"]) is None


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(refused.PACKAGES, ("load_format", "runai_streamer"), "no_such_package")
    with pytest.raises(ConfigError, match="runai_streamer needs the package no_such_package"):
        choices.refuse_flags(["--load-format", "runai_streamer"])


def test_an_ffn_rank_gets_what_decides_the_experts(parser):
    line = "--kernel-config.moe_backend marlin --load-format fastsafetensors --revision r --seed 3"
    given = AsyncEngineArgs.from_cli_args(parser.parse_args(line.split()))
    own = AsyncEngineArgs(**choices.for_ffn_rank(vars(given)))
    assert (own.moe_backend, own.load_format) == ("marlin", "safetensors")
    assert (own.revision, own.seed) == ("r", 0)


@pytest.mark.parametrize("file", [file for file in passed.WORKS if "test_flags" in file])
def test_the_evidence_names_each_choice(file):
    text = (Path(__file__).parents[1] / file).read_text().replace("-", "_")
    words = {word for choice in passed.WORKS[file].split() for word in choice.split("=")}
    assert {word for word in words if word not in text} == set()


def test_checking_flags_imports_neither_vllm_nor_torch():
    program = (
        "import sys, afdserve.vllm_plugin.choices as choices; choices.refuse_flags(['--seed', '1'])"
        "; sys.exit(bool({'vllm', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", program], timeout=60).returncode == 0

import json
import math
import re

import pytest

from afdserve.doctor import read_gsm8k
from afdserve.errors import ConfigError
from afdserve.launch.supervisor import StopRequest
from tests.e2e.accuracy import gsm8k
from tests.e2e.process_utils import Processes, tool

GOOD = {"samples": 7, "strict_match": 2 / 7, "flexible_match": 0.0}
MESSES = {
    "byte-order mark": lambda text: b"\xef\xbb\xbf" + text,
    "CRLF": lambda text: text.replace(b"\n", b"\r\n"),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \t\n\n"),
    "no last line end": bytes.rstrip,
}


@pytest.mark.parametrize("mess", MESSES)
def test_an_untidy_file_reads_like_a_clean_one(gsm8k_dir, mess):
    path = gsm8k_dir / "test.jsonl"
    clean = read_gsm8k(path)
    path.write_bytes(MESSES[mess](path.read_bytes()))
    assert read_gsm8k(path) == clean and len(clean) == 9


def test_a_line_separator_inside_a_question_does_not_end_the_line(tmp_path):
    sample = {"question": "One\u2028two?", "answer": "#### 3"}
    (tmp_path / "test.jsonl").write_text(json.dumps(sample, ensure_ascii=False), encoding="utf-8")
    assert read_gsm8k(tmp_path / "test.jsonl") == [sample]


@pytest.mark.parametrize(
    "line", ["{", "[]", '{"question": "q"}', '{"question": "q", "answer": ""}']
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "test.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(ConfigError, match=r"Line 2 of .*AFD_GSM8K_DIR"):
        read_gsm8k(tmp_path / "test.jsonl")


def test_only_the_sample_count_and_strict_match_are_gated():
    assert gsm8k.score_problems(GOOD, 7, 0.27) == []


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"samples": 6}, "6 samples instead of 7"),
        ({"samples": 8}, "8 samples instead of 7"),
        ({"strict_match": 1 / 7, "flexible_match": 1.0}, "below 0.27"),
        ({"strict_match": math.nan}, "strict_match is nan"),
        ({"strict_match": math.inf}, "strict_match is inf"),
        ({"strict_match": None}, "strict_match is None"),
        ({"flexible_match": math.nan}, "flexible_match is nan"),
    ],
)
def test_bad_scores_fail(change, problem):
    (found,) = gsm8k.score_problems(GOOD | change, 7, 0.27)
    assert problem in found


@pytest.mark.slow
def test_lm_eval_scores_a_server_from_untidy_files(serve, gsm8k_dir, tmp_path):
    for path in gsm8k_dir.iterdir():
        for mess in ("blank lines", "CRLF", "byte-order mark"):
            path.write_bytes(MESSES[mess](path.read_bytes()))
    asked = {}

    def answer(path, body):
        *shots, number = map(int, re.findall(r"Question: What is (\d+)\?", body["prompt"]))
        asked[number] = (path, len(shots), body["max_tokens"], body["temperature"], body["model"])
        text = f" #### {number}" if number < 2 else " It is 2" if number == 2 else " #### 99"
        return 200, {"choices": [{"index": 0, "text": text}]}

    arguments = serve(answer), "a,b=c", gsm8k_dir, tmp_path / "out", "--limit", 7
    with Processes(tmp_path, StopRequest()) as processes:
        processes.run(tool("gsm8k", gsm8k.__name__, *arguments, env=gsm8k.OFFLINE), 120)

    assert processes.problems == []
    assert asked == dict.fromkeys(range(7), ("/v1/completions", 8, 512, 0, "a,b=c"))
    scores = json.loads((tmp_path / "out" / gsm8k.SCORES).read_text())
    assert scores == {"samples": 7, "strict_match": 2 / 7, "flexible_match": 3 / 7}

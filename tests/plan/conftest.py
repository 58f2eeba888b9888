import json

import pytest

from afdserve import cli


@pytest.fixture
def folder(tmp_path):
    def write(config, encoding="utf-8"):
        text = config if isinstance(config, str) else json.dumps(config, indent=1)
        (tmp_path / "config.json").write_text(text, encoding=encoding, newline="\r\n")
        return tmp_path

    return write


@pytest.fixture
def plan(folder, capsys):
    def run(config, line, encoding="utf-8"):
        status = cli.main(["plan", str(folder(config, encoding)), *line.split()])
        return status, "".join(capsys.readouterr())

    return run

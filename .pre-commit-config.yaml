# The hooks use the tools of the active environment: pip install -e '.[dev]'
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: python -m ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: python -m ruff format --check --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: python -m mypy
        language: system
        files: ^(src/|pyproject\.toml$)
        pass_filenames: false
      - id: conflict-markers
        name: no merge conflict markers
        entry: ^(<{7}|>{7})\s
        language: pygrep
        types: [text]

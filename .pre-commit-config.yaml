# The tools come from the active environment (the `lint` extra), as they do in .ci/run.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: mypy
        name: mypy
        entry: mypy
        language: system
        files: ^src/
        pass_filenames: false
      - id: layers
        name: import layers
        entry: lint-imports
        language: system
        files: ^(src/|pyproject\.toml)
        pass_filenames: false

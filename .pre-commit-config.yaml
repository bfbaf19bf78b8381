# The tools are those of `.venv`, so that their versions are the ones in constraints.txt.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        files: \.(py|ipynb)$
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        files: \.(py|ipynb|md)$

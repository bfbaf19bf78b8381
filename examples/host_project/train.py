"""The `lightning-models` command, run from here so that `config.yaml` can name this project's classes."""

from lightning_models.cli import main

if __name__ == "__main__":
    main()

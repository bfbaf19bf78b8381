"""A plain LightningModule, on which a fault of shared code is tried once."""


class ModelKit:
    name = "toy"

    def write_data(self, folder):
        """Its points are drawn."""

    def flags(self, data_dir):
        """It is wide enough for its checkpoint to fill a small disk."""
        return ["--model=tests.callbacks.plain.Regression", "--model.width=2000", "--data=tests.callbacks.plain.Points"]

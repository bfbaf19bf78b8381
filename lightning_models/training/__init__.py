"""What the models' LightningModules share: the base class, fine-tuning, importing, and checkpoint contents."""

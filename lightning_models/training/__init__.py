"""What every model's LightningModule shares: randomness, resuming, evaluation, fine-tuning and checkpoint contents."""

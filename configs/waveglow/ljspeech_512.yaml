# NVIDIA's WaveGlow at 512 channels on LJ Speech. They trained it with --trainer.precision 16-mixed.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    channels: 512
    optimizer: {name: adam, lr: 0.0001}
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    dataset: ljspeech
    segment_samples: 16000
    batch_size: 3
    val_fraction: 0.002
    num_workers: 2
original_batch: 24 # The published model's: 3 on each of 8 GPUs.
trainer:
  max_steps: 580000
  val_check_interval: 2000
  check_val_every_n_epoch: null

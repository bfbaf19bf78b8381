# A small WaveGlow on LJ Speech or your own recordings: about ten minutes on two cores.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    flows: 4
    layers: 6
    channels: 32
    encoder_channels: 32
    optimizer: {name: muon, lr: 0.003, momentum: 0.9}
    schedule: {name: linear, warmup_steps: 50, decay_fraction: 0.7}
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    dataset: ljspeech
    segment_samples: 4096
    batch_size: 4
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 5000
  val_check_interval: 2500
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

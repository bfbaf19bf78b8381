# A small WaveGlow on LJ Speech or your own recordings: up to ten minutes on two cores.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    flows: 2
    layers: 4
    channels: 64
    group: 32
    encoder_channels: 64
    shaping: true
    objective: energy
    optimizer: {name: muon, lr: 0.006, momentum: 0.9, weight_decay: 0.03, no_decay: [bias, length, mix]}
    schedule: {name: linear, warmup_steps: 50, decay_fraction: 0.7}
    monitor: val/stoi
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    dataset: ljspeech
    segment_samples: 8192
    batch_size: 4
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 6000
  val_check_interval: 1500
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

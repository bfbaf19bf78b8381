# A larger WaveGlow of the same kind as ljspeech_small: up to two hours on two cores.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    flows: 4
    layers: 4
    channels: 128
    group: 32
    encoder_channels: 128
    shaping: true
    objective: energy
    optimizer: {name: muon, lr: 0.003, momentum: 0.9, weight_decay: 0.03, no_decay: [bias, length, mix]}
    schedule: {name: linear, warmup_steps: 50, decay_fraction: 0.7}
    monitor: val/stoi
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    dataset: ljspeech
    segment_samples: 8192
    batch_size: 6
    val_fraction: 0.05
    test_fraction: 0.1
trainer:
  max_steps: 13500
  val_check_interval: 1500
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

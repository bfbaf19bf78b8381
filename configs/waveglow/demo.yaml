# A tiny WaveGlow on five shipped LibriVox clips: offline, about a minute on two cores.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    features: {sample_rate: 16000}
    flows: 4
    layers: 5
    channels: 24
    encoder_channels: 16
    optimizer: {name: muon, lr: 0.005, momentum: 0.9}
    schedule: {name: inverse_sqrt, warmup_steps: 30}
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    dataset: librivox
    segment_samples: 2048
    batch_size: 4
trainer:
  max_steps: 400
  val_check_interval: 100
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  log_every_n_steps: 10

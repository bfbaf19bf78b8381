# A tiny post-net on five shipped LibriVox clips: offline, about a minute on two cores.
model:
  class_path: lightning_models.PostNet
  init_args:
    features: {sample_rate: 16000, n_fft: 1024, hop_length: 200, win_length: 800}
    channels: 48
    bank_size: 4
    highway_layers: 2
    gru_layers: 1
    optimizer: {name: muon, lr: 0.005, momentum: 0.9}
    schedule: {name: inverse_sqrt, warmup_steps: 30}
data:
  class_path: lightning_models.datamodules.PostNetDataModule
  init_args:
    dataset: librivox
    segment_frames: 32
    batch_size: 12
trainer:
  max_steps: 800
  val_check_interval: 200
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0
  log_every_n_steps: 10

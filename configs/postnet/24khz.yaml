# The small post-net for your own recordings at 24 kHz: minutes on two cores.
model:
  class_path: lightning_models.PostNet
  init_args:
    features: {sample_rate: 24000, n_fft: 2048, hop_length: 300, win_length: 1200}
    channels: 16
    bank_size: 4
    highway_layers: 1
    gru_layers: 1
    skip_channels: 256
    skip_layers: 3
    loss_exponent: 0.3
    griffin_lim_momentum: 0.99
    match_mel: true
    power: 1.0
    optimizer: {name: muon, lr: 0.003, momentum: 0.9, weight_decay: 0.05, no_decay: [bias, norm, output]}
    schedule: {name: linear, warmup_steps: 30, decay_fraction: 0.8}
data:
  class_path: lightning_models.datamodules.PostNetDataModule
  init_args:
    segment_frames: 32
    speed_change: 0.08
    batch_size: 32
    val_fraction: 0.05
trainer:
  max_steps: 2400
  val_check_interval: 1200
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

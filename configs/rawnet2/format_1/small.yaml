# A small speaker model for minutes or hours of speech: a few minutes on two cores.
model:
  class_path: lightning_models.RawNet2
  init_args:
    window: 16000
    sinc_filters: 80
    sinc_taps: 641
    energy_hop: 160
    channels: [64, 64]
    pooling: statistics
    embedding_size: 192
    loss: aam
    margin_steps: [0, 200]
    overlap: 8000
    whitening: 1.0
    monitor: val/loss
    optimizer: {name: muon, lr: 0.003, momentum: 0.9, weight_decay: 0.1, amsgrad: null, no_decay: [bias, "*norm", filters]}
    schedule: {name: linear, warmup_steps: 30, decay_fraction: 0.7}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 48
    val_fraction: 0.08
    augment: {speeds: [0.9, 1.0, 1.1]}
trainer:
  max_steps: 2000
  val_check_interval: 1000
  check_val_every_n_epoch: null

# A small speaker model for minutes or hours of speech: about ten minutes on two cores.
model:
  class_path: lightning_models.RawNet2
  init_args:
    window: 16000
    sinc_filters: 80
    sinc_taps: 641
    energy_hop: 160
    max_frequency: 7000
    energy_floor: 1.0e-8
    channels: [64, 64]
    pooling: statistics
    embedding_size: 192
    loss: aam
    margin_steps: [0, 200]
    overlap: 8000
    trim_silence: true
    whitening: 5.0
    as_norm: 300
    false_accept_rate: 0.02
    monitor: val/gaussian_eer
    optimizer: {name: muon, lr: 0.003, momentum: 0.9, weight_decay: 0.1, amsgrad: null, no_decay: [bias, "*norm", filters]}
    schedule: {name: linear, warmup_steps: 30, decay_fraction: 0.7}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 48
    val_fraction: 0.12
    val_seconds: 2.0
    conditions: true
    augment:
      speeds: [0.9, 1.0, 1.1]
      noise: 0.4
      snr_db: [3, 25]
      reverb: 0.25
      pauses: 0.1
      telephone: 0.2
      codec: 0.03
      resample: 0.15
trainer:
  max_steps: 2000
  val_check_interval: 2000
  check_val_every_n_epoch: null

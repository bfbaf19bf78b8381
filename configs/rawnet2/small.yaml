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
    across_bands: true
    channels: [16, 32, 32, 32]
    pooling: statistics
    embedding_size: 192
    loss: aam
    margin_steps: [0, 200]
    overlap: 8000
    trim_silence: true
    whitening: 5.0
    as_norm: 50
    freeze: [filters] # They would move by a few hertz, at a fifth of the cost of a step.
    monitor: val/gaussian_eer
    optimizer: {name: muon, lr: 0.003, momentum: 0.9, weight_decay: 0.1, amsgrad: null, no_decay: [bias, "*norm", classifier]}
    schedule: {name: linear, warmup_steps: 30, decay_fraction: 0.7}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 48
    val_fraction: 0.12
    val_seconds: 2.0
    augment:
      speeds: [0.8, 0.9, 1.0, 1.1, 1.2]
      noise: 0.55
      snr_db: [0, 20]
      reverb: 0.25
      microphone: 0.3
      pauses: 0.15
      telephone: 0.2
      resample: 0.1
trainer:
  max_steps: 3000
  val_check_interval: 3000
  check_val_every_n_epoch: null

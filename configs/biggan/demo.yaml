# Drawing handwritten digits: offline, about a minute on two cores.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 32
    g_channels: 4
    d_channels: 8
    z_size: 8
    embedding_size: 16
    g_spectral_norm: false
    optimizer: {name: muon, lr: 0.001, adam_lr: 0.002, momentum: 0.5, betas: [0.0, 0.99]}
    d_lr: 0.006 # With a slower discriminator, each digit collapses to one shape.
    schedule: {name: linear, warmup_steps: 10, decay_fraction: 0.5}
    label_prior: data
    ema_decay: 0.95
    ema_start: 50
    extractor: pixels # It needs no download.
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    dataset: digits
    batch_size: 16
    val_samples: 500
    test_samples: 2000
trainer:
  max_steps: 800
  val_check_interval: 200
  check_val_every_n_epoch: null
  log_every_n_steps: 20

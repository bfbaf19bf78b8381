# Drawing handwritten digits: offline, about a minute on two cores.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 32
    g_channels: 4
    d_channels: 4
    z_size: 16
    conditioning: per_layer
    optimizer: {name: muon, lr: 0.004, momentum: 0.5, betas: [0.0, 0.99]}
    d_lr: null
    schedule: {name: inverse_sqrt, warmup_steps: 20}
    ema_decay: 0.95
    ema_start: 50
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    dataset: digits
    batch_size: 16
    val_samples: 500
    test_samples: 2000
trainer:
  max_steps: 600
  val_check_interval: 200
  check_val_every_n_epoch: null
  log_every_n_steps: 20

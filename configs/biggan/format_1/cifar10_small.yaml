# A small BigGAN on CIFAR-10 or your own pictures at 32 px: about ten minutes on two cores.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 32
    g_channels: 8
    d_channels: 8
    z_size: 64
    embedding_size: 16
    g_spectral_norm: false
    optimizer: {name: muon, lr: 0.002, momentum: 0.8, betas: [0.0, 0.99]}
    d_lr: 0.004
    schedule: {name: linear, warmup_steps: 20, decay_fraction: 0.7}
    ema_decay: 0.995
    ema_start: 100
    extractor: resnet18
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    dataset: cifar10
    batch_size: 16
    flips: true
    val_samples: 4000
    test_samples: 4000
trainer:
  max_steps: 4400
  val_check_interval: 2200
  check_val_every_n_epoch: null

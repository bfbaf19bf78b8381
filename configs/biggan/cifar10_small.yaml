# A small BigGAN on CIFAR-10 or your own images at 32 px: about ten minutes on two cores.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 32
    g_channels: 8
    d_channels: 8
    z_size: 128
    embedding_size: 16
    g_spectral_norm: false
    d_activation: leaky_relu
    optimizer: {name: muon, lr: 0.002, adam_lr: 0.001, momentum: 0.8, betas: [0.0, 0.99]}
    d_lr: 0.008 # Where D falls behind, each class shrinks to one palette.
    patch_logits: true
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
  max_steps: 6000
  val_check_interval: 3000
  check_val_every_n_epoch: null

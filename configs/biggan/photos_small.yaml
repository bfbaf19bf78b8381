# Any folder of photographs at 32 px: about ten minutes on two cores.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 32
    tapered: true
    d_classifier: true
    g_channels: 8
    d_channels: 8
    z_size: 128
    embedding_size: 16
    g_spectral_norm: false
    d_activation: leaky_relu
    optimizer: {name: muon, lr: 0.002, adam_lr: 0.001, momentum: 0.8, betas: [0.0, 0.99]}
    d_lr: 0.008
    schedule: {name: linear, warmup_steps: 20, decay_fraction: 0.7}
    patch_logits: true
    label_prior: data
    ema_decay: 0.995
    ema_start: 100
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    batch_size: 16
    flips: true
    balance: true
    val_samples: 1000
    test_samples: 2000
trainer:
  max_steps: 6000
  val_check_interval: 3000
  check_val_every_n_epoch: null

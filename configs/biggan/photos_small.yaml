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
    schedule: {name: linear, warmup_steps: 20, decay_fraction: 0.33}
    patch_logits: true
    vision_aid: 0.6
    vision_aid_start: 2000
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
  max_steps: 3800
  val_check_interval: 1900
  check_val_every_n_epoch: null

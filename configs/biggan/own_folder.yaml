# Some hundreds or thousands of your own images at 64 px, with adaptive augmentation: under an hour on two cores.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 64
    g_channels: 8
    d_channels: 12
    d_classifier: true
    z_size: 160
    embedding_size: 16
    g_attention: []
    g_spectral_norm: false
    d_activation: leaky_relu # Under augmentation, half of a ReLU's units die.
    optimizer: {name: muon, lr: 0.002, adam_lr: 0.0007, momentum: 0.8, betas: [0.0, 0.99]}
    d_lr: 0.008
    schedule: {name: linear, warmup_steps: 20, decay_fraction: 0.7}
    patch_logits: true
    diff_augment: [color, translation, cutout]
    ada_target: 0.6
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
  max_steps: 10000
  val_check_interval: 2000
  check_val_every_n_epoch: null

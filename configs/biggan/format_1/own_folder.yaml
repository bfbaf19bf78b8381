# Some hundreds or thousands of your own pictures at 64 px, with DiffAugment and LeCam: hours on one GPU.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 64
    g_channels: 32
    d_channels: 32
    g_attention: []
    optimizer: {name: adam, lr: 0.0002, betas: [0.0, 0.999], eps: 1.0e-6}
    d_lr: 0.0004
    diff_augment: [color, translation, cutout]
    lecam: 0.3
    label_prior: data
    ema_decay: 0.999
    ema_start: 1000
    extractor: resnet18
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    batch_size: 32
    flips: true
    val_samples: 5000
    test_samples: 5000
    num_workers: 2
stopping:
  patience: 10
trainer:
  max_steps: 100000
  val_check_interval: 1000
  check_val_every_n_epoch: null

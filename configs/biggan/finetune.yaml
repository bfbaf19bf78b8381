# Adapt a trained BigGAN, named by --model.init_from, to some hundreds or thousands of your own images.
model:
  class_path: lightning_models.BigGAN
  init_args:
    optimizer: {name: adam, lr: 0.0002}
    d_lr: 0.0004
    schedule: {name: fixed, warmup_steps: 50}
    diff_augment: [color, translation, cutout]
    label_prior: data
    ema_decay: 0.99
    ema_start: 0
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    batch_size: 16
    flips: true
    val_samples: 2000
    test_samples: 2000
stopping:
  patience: 4
trainer:
  max_steps: 5000
  val_check_interval: 250
  check_val_every_n_epoch: null

# The Ascend port's ImageNet run at 128 px: eight NPUs in float32, at a tenth of the original's rates, with no average.
model:
  class_path: lightning_models.BigGAN
  init_args:
    g_channels: 96
    d_channels: 96
    g_output_norm: false
    optimizer: {name: adam, lr: 0.00001, betas: [0.0, 0.999], eps: 1.0e-6}
    d_lr: 0.00004
    d_accumulation: 8
    g_accumulation: 8
    ema_decay: 0.0
    extractor: inception
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    batch_size: 32
    val_fraction: 0 # As in the papers, samples are compared with the training set.
    val_samples: 50000
    num_workers: 4
original_batch: 2048
trainer:
  accelerator: npu
  devices: 8
  max_steps: 150000
  val_check_interval: 2000
  check_val_every_n_epoch: null
  log_every_n_steps: 10

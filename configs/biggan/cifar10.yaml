# The original's CIFAR-10 run: 500 epochs on one GPU.
model:
  class_path: lightning_models.BigGAN
  init_args:
    resolution: 32
    z_size: 128
    conditioning: per_layer
    spectral_eps: 1.0e-8
    init: normal
    optimizer: {name: adam, lr: 0.0002, betas: [0.0, 0.999], eps: 1.0e-8}
    d_lr: 0.0002
    d_steps: 4
    ema_start: 1000
    extractor: inception
data:
  class_path: lightning_models.datamodules.BigGANDataModule
  init_args:
    dataset: cifar10
    batch_size: 50
    val_fraction: 0 # As in the papers, samples are compared with the training set.
    val_samples: 50000
    num_workers: 2
original_batch: 50
trainer:
  max_epochs: 500
  val_check_interval: 5000
  check_val_every_n_epoch: null

# Adapt a trained speaker model, named by --model.init_from, to your own speakers and microphones.
model:
  class_path: lightning_models.RawNet2
  init_args:
    monitor: val/gaussian_eer
    margin_steps: [0, 200]
    optimizer: {name: adam, lr: 0.0001}
    schedule: {name: linear, warmup_steps: 50}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 32
stopping:
  patience: 4
trainer:
  max_steps: 1000
  val_check_interval: 100
  check_val_every_n_epoch: null

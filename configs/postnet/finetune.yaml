# Adapt a trained post-net, named by --model.init_from, to another voice.
model:
  class_path: lightning_models.PostNet
  init_args:
    optimizer: {name: adam, lr: 0.0002}
    schedule: {name: linear, warmup_steps: 30}
data:
  class_path: lightning_models.datamodules.PostNetDataModule
  init_args:
    segment_frames: 64
    batch_size: 16
stopping:
  patience: 4
trainer:
  max_steps: 1000
  val_check_interval: 100
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

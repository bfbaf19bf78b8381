# Adapt a trained WaveGlow, named by --model.init_from, to another voice.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    optimizer: {name: adam, lr: 0.00005}
    schedule: {name: linear, warmup_steps: 50}
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    segment_samples: 8192
    batch_size: 4
stopping:
  patience: 4
trainer:
  max_steps: 2000
  val_check_interval: 200
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

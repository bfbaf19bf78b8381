# Adapt a trained translator, named by --model.init_from, to some hundreds or thousands of your own pairs.
model:
  class_path: lightning_models.Transformer
  init_args:
    optimizer: {name: adam, lr: 0.0001}
    schedule: {name: linear, warmup_steps: 20}
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    max_tokens: 1500
stopping:
  patience: 4
trainer:
  max_steps: 500
  val_check_interval: 25
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

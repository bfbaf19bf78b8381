# The post-net of Transformer-TTS and Parakeet on LJ Speech, with their settings. It needs an accelerator.
model:
  class_path: lightning_models.PostNet
  init_args:
    optimizer: {name: adam, lr: 0.001}
    schedule: {name: noam, warmup_steps: 4000}
data:
  class_path: lightning_models.datamodules.PostNetDataModule
  init_args:
    dataset: ljspeech
    batch_size: 32
    val_fraction: 0.002
    num_workers: 4
original_batch: 32
trainer:
  max_steps: 100000 # The length of Transformer-TTS's published run.
  val_check_interval: 2000
  check_val_every_n_epoch: null
  gradient_clip_val: 1.0

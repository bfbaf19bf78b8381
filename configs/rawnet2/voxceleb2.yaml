# Jung's RawNet2 on VoxCeleb2, with his settings. It needs an accelerator.
model:
  class_path: lightning_models.RawNet2
  init_args:
    optimizer: {name: adam, lr: 0.001, amsgrad: true, weight_decay: 0.0001, no_decay: ["*norm"]}
    schedule: {name: inverse_time, decay_rate: 0.0001}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 100
    num_workers: 8
seed_everything: 1234
original_batch: 100
trainer:
  max_epochs: 80

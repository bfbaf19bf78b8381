# The Ascend port's RawNet2 on VoxCeleb2: eight NPUs, float16 with a fixed loss scale.
model:
  class_path: lightning_models.RawNet2
  init_args:
    optimizer: {name: adam, lr: 0.001, amsgrad: true, weight_decay: 0.0001, no_decay: ["*norm"]}
    schedule: {name: inverse_time, decay_rate: 0.0001}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 128
    num_workers: 8
seed_everything: 1234
original_batch: 1024
loss_scale: 128
trainer:
  accelerator: npu
  devices: 8
  precision: 16-mixed
  max_epochs: 20

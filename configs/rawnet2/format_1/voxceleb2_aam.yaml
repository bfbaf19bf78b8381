# RawNet2 on VoxCeleb2 with AAM-softmax, augmentation and AS-norm, after WeSpeaker's settings. It is not tuned.
model:
  class_path: lightning_models.RawNet2
  init_args:
    window: 32000
    pooling: statistics
    embedding_size: 256
    loss: aam
    margin: 0.2
    margin_steps: [50000, 150000]
    as_norm: 300
    optimizer: {name: adamw, lr: 0.001, amsgrad: false, weight_decay: 0.05, no_decay: [bias, "*norm", front]}
    schedule: {name: cosine, warmup_steps: 5000}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    batch_size: 128
    num_workers: 8
    # Noise and rooms are generated. Recorded ones are better: set noise_dir to MUSAN, and reverb_dir to responses.
    augment: {speeds: [0.9, 1.0, 1.1], noise: 0.35, snr_db: [0, 15], reverb: 0.35}
averaging: {mode: mean, start_step: 550000, every_n_steps: 5000}
trainer:
  max_steps: 600000
  val_check_interval: 25000
  check_val_every_n_epoch: null

# Telling synthetic voices apart, with unseen ones in the trials: offline, about a minute on two cores.
model:
  class_path: lightning_models.RawNet2
  init_args:
    window: 6000
    sinc_filters: 16
    sinc_taps: 129
    channels: [16, 16, 32, 32]
    gru_size: 48
    embedding_size: 48
    min_speech: 0.2 # The detector hears little speech in some synthetic voices.
    optimizer: {name: muon, lr: 0.005, momentum: 0.9, amsgrad: null}
    schedule: {name: inverse_sqrt, warmup_steps: 30}
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    dataset: voices
    batch_size: 24
    conditions: false # They would take as long as the training.
trainer:
  max_steps: 400
  val_check_interval: 100
  check_val_every_n_epoch: null
  log_every_n_steps: 10

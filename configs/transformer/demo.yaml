# English to German number words (synthetic): offline, about a minute on two cores.
model:
  class_path: lightning_models.Transformer
  init_args:
    dim: 64
    ffn_dim: 256
    heads: 4
    encoder_layers: 2
    decoder_layers: 2
    norm: pre
    tie_embeddings: all
    dropout: 0.05
    optimizer: {name: muon, lr: 0.005, adam_lr: 0.01, weight_decay: 0.01}
    schedule: {name: inverse_sqrt, warmup_steps: 40}
    beam_margin: 1.6
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    dataset: numbers
    vocab_size: 1000
    max_tokens: 1024
trainer:
  max_steps: 400
  val_check_interval: 100
  check_val_every_n_epoch: null
  log_every_n_steps: 10

# English to German on Multi30k, for longer: under an hour on two cores.
model:
  class_path: lightning_models.Transformer
  init_args:
    dim: 128
    ffn_dim: 512
    heads: 4
    encoder_layers: 4
    decoder_layers: 3
    norm: pre
    tie_embeddings: all
    attention_bias: false
    dropout: 0.15
    optimizer: {name: muon, lr: 0.006, adam_lr: 0.01, momentum: 0.9, weight_decay: 0.1, no_decay: [bias, "*norm"]}
    schedule: {name: linear, warmup_steps: 100, decay_fraction: 0.85}
    beam: 10
    beam_margin: 3.0
    lenpen: 1.3
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    dataset: multi30k
    vocab_size: 5000
    max_tokens: 2500
trainer:
  max_steps: 3600
  val_check_interval: 1800
  check_val_every_n_epoch: null

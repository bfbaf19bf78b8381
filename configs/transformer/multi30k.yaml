# English to German on Multi30k: about ten minutes on two cores.
model:
  class_path: lightning_models.Transformer
  init_args:
    dim: 128
    ffn_dim: 512
    heads: 4
    encoder_layers: 3
    decoder_layers: 2
    norm: pre
    tie_embeddings: all
    attention_bias: false
    dropout: 0.05
    optimizer: {name: muon, lr: 0.006, adam_lr: 0.01, momentum: 0.9, weight_decay: 0.15, no_decay: [bias, "*norm"]}
    schedule: {name: linear, warmup_steps: 60, decay_fraction: 0.85}
    lenpen: 1.6
    beam_margin: 1.6
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    dataset: multi30k
    vocab_size: 5000
    max_tokens: 1500
trainer:
  max_steps: 2300
  val_check_interval: 1150
  check_val_every_n_epoch: null

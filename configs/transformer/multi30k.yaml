# English to German on Multi30k: under ten minutes on two cores.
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
    optimizer: {name: muon, lr: 0.006, adam_lr: 0.01, weight_decay: 0.08, no_decay: [bias, "*norm", embedding]}
    schedule: {name: linear, warmup_steps: 60, decay_fraction: 0.7}
    lenpen: 1.6
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    dataset: multi30k
    vocab_size: 4000
    max_tokens: 1500
trainer:
  max_steps: 2200
  val_check_interval: 1100
  check_val_every_n_epoch: null

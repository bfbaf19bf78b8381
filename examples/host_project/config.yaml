model:
  class_path: models.WordDropoutTransformer
  init_args:
    word_dropout: 0.02
    dim: 32
    ffn_dim: 64
    heads: 2
    encoder_layers: 1
    decoder_layers: 1
    monitor: val/loss
    optimizer: {lr: 0.003}
    schedule: {warmup_steps: 20}
data:
  class_path: datamodules.json_lines.JsonLinesDataModule
  init_args:
    records: pairs.jsonl
trainer:
  max_steps: 200
  val_check_interval: 100
  check_val_every_n_epoch: null

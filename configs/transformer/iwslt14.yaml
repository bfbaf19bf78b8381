# German to English on IWSLT14 with fairseq's settings: hours on one GPU.
original_batch: 4096
model:
  class_path: lightning_models.Transformer
  init_args:
    preset: transformer_iwslt_de_en
    tie_embeddings: decoder
    dropout: 0.3
    optimizer: {name: adamw, lr: 0.0005, betas: [0.9, 0.98], weight_decay: 0.0001}
    schedule: {name: inverse_sqrt, warmup_steps: 4000}
    beam: 5
    max_len_a: 1.2
    max_len_b: 10
    documents: {in_scoring: false}
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    source_lang: de
    target_lang: en
    vocab_size: 10000
    max_tokens: 4096
    batch_multiple: 8
    clean: false
    num_workers: 2
trainer:
  max_epochs: 50

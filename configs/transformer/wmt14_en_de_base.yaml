# English to German on WMT14, the base model with NVIDIA's settings: eight GPUs, and --trainer.precision 16-mixed.
original_batch: 81920
model:
  class_path: lightning_models.Transformer
  init_args:
    preset: transformer_wmt_en_de
    tie_embeddings: all
    attention_bias: false
    dropout: 0.1
    optimizer: {name: adamw, lr: 0.000846, betas: [0.9, 0.997], eps: 1.0e-9}
    schedule: {name: inverse_sqrt, warmup_steps: 4000}
    max_len_a: 0
    max_len_b: 200
    bleu_lowercase: true
    documents: {in_scoring: false}
data:
  class_path: lightning_models.datamodules.TransformerDataModule
  init_args:
    vocab_size: 33712
    max_tokens: 10240
    batch_multiple: 8
    clean: false
    num_workers: 2
trainer:
  max_epochs: 30

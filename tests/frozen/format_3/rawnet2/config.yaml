seed_everything: 1
model:
  class_path: lightning_models.RawNet2
  init_args:
    speakers: null
    sample_rate: 16000
    window: 800
    sinc_filters: 8
    sinc_taps: 65
    channels:
    - 8
    - 8
    gru_size: 8
    gru_layers: 1
    embedding_size: 8
    pre_activation: true
    energy_hop: 40
    max_frequency: 7000.0
    energy_floor: 1.0e-08
    across_bands: true
    pooling: statistics
    loss: softmax
    margin: 0.2
    margin_steps:
    - 0
    - 1000
    aam_scale: 32.0
    overlap: null
    trim_silence: true
    min_speech: 0.0
    false_accept_rate: 0.05
    whitening: 5.0
    as_norm: 5
    dcf_prior: 0.01
    optimizer:
      name: muon
      lr: 0.005
      weight_decay: 0.0001
      no_decay:
      - '*norm'
      betas: null
      eps: null
      amsgrad: null
      momentum: 0.9
      nesterov: null
      adam_lr: null
      npu_fused: false
    schedule:
      name: inverse_sqrt
      warmup_steps: 30
      warmup_init_lr: 0.0
      decay_fraction: 1.0
      decay_rate: 0.0001
      epoch_lrs: []
      anneal_from_epoch: null
      shrink: 0.1
      patience: 0
    monitor: val/gaussian_eer
    monitor_mode: null
    previews: 0
    init_from: null
    freeze: []
data:
  class_path: lightning_models.datamodules.RawNet2DataModule
  init_args:
    data_dir: null
    train_path: null
    val_path: null
    test_path: null
    columns: null
    encoding: utf-8
    val_trials: null
    test_trials: null
    trials_dir: null
    speaker_depth: 1
    val_fraction: 0.02
    val_seconds: null
    conditions: true
    augment:
      speeds:
      - 1.0
      noise: 0.2
      snr_db:
      - 5.0
      - 20.0
      noise_dir: null
      reverb: 0.0
      reverb_dir: null
      microphone: 0.2
      pauses: 0.0
      telephone: 0.2
      codec: 0.2
      resample: 0.0
    task: embed
    num_speakers: null
    dataset: voices
    batch_size: 8
    skip_broken: false
    cache_dir: null
    num_workers: 0
save_predictions: false
lr_scheduler_interval: epoch
loss_scale: null
original_batch: null
compile: false
tf32: true
checkpoint:
  every_minutes: 5.0
  every_n_steps: null
  every_n_epochs: null
  keep_last: 3
averaging:
  mode: none
  decay: 0.999
  start_step: 0
  every_n_steps: 1
stopping:
  target: null
  patience: null
  min_lr: null
trainer:
  accelerator: cpu
  strategy: auto
  devices: '1'
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: 6
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 100
  check_val_every_n_epoch: null
  num_sanity_val_steps: null
  log_every_n_steps: 2
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: null
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
optimizer: null
lr_scheduler: null

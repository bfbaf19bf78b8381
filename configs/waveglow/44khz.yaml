# NVIDIA's WaveGlow at 256 channels for your own recordings at 44.1 kHz, with mels of the whole band. It needs accelerators.
model:
  class_path: lightning_models.WaveGlow
  init_args:
    features: {sample_rate: 44100, n_fft: 2048, hop_length: 512, win_length: 2048, n_mels: 128, fmax: null}
    channels: 256
    group: 16
    optimizer: {name: adam, lr: 0.0001}
data:
  class_path: lightning_models.datamodules.WaveGlowDataModule
  init_args:
    segment_samples: 32768
    batch_size: 12
    num_workers: 2
trainer:
  max_steps: 580000
  val_check_interval: 2000
  check_val_every_n_epoch: null

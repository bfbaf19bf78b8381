"""Sound: files, spectra and mel files. All of it runs on the CPU, since an NPU lacks complex numbers."""

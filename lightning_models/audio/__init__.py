"""Sound: files, spectra and mel files."""

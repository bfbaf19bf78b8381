"""Files: atomic writes, caches, checkpoints and downloads."""

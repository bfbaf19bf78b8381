"""Reading sentence pairs and terms from the files that people keep them in."""

"""Finding, checking and indexing audio files, for every model that listens."""

"""From embeddings to scores, thresholds and groups."""

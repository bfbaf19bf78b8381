"""From source ids to target ids: beam search, sampling and constraints."""

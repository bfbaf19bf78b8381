"""The models' base classes, and what Lightning lacks: loop counters, ranks, seeds and settings."""

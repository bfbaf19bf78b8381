"""What a run shows of itself: its loggers, bar, speed, samples and summary."""

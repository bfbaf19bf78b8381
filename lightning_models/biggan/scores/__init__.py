"""Feature extractors, and the scores of one set of images against another."""

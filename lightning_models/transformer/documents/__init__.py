"""Text as people write it: sentences, protected spans and terms."""

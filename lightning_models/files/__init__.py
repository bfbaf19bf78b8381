"""Atomic writes, URLs, the cache, downloads, text and tables."""

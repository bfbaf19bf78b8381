"""Recordings and their mels, for both vocoders."""

"""The host project's own datamodules."""

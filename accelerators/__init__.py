"""Lightning plugins for devices that Lightning itself does not support. They import no model."""

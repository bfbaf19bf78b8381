"""Our checkpoints and their migrations, other programs' pickles, export and sharing."""

"""Readers of data sets as people keep them. They know no model, so scoring and calibrating use them too."""

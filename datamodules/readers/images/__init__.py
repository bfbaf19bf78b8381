"""Reading sets of images, in every form that people keep them, into a cache of squares."""

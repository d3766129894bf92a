"""Every rank has the whole model."""

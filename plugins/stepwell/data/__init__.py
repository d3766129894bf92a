"""Loaders that resume faster."""

from stepwell.data.seeded import SeededLoader

__all__ = ["SeededLoader"]

"""A run's loaders: where they come from, how they are combined, and the position in them."""

"""Lightning's loaders and fetchers, with a position that can be saved and sought."""

"""Where a run is, and how it gets back there."""

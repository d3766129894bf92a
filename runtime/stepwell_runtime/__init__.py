"""Stepwell's core: state machines, the bus and the loops. Users import its names from `stepwell`."""

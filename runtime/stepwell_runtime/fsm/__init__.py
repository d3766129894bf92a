"""The state machines: their one table of moves, their counters, and the built-in ones."""

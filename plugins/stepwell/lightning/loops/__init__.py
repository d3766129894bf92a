"""Our loops, going by the rules and the counters of Lightning's."""

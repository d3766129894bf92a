"""How the ranks exchange values, agree on decisions, and notice that one has failed."""

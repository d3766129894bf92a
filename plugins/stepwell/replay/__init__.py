"""`stepwell replay`: a recorded command, run again up to one of its steps. Planning it imports no torch."""

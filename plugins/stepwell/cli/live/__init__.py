"""The commands that look at a live run, and steer it."""

"""The commands that read a checkpoint."""

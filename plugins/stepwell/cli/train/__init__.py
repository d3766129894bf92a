"""The commands that train and evaluate from a config."""

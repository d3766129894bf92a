"""`ModelCheckpoint`: when to save, and which files to keep."""

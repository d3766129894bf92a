"""What a checkpoint is on disk: a file, a folder of shards, or a part for each rank."""

"""The `stepwell` command. Nothing here imports torch."""

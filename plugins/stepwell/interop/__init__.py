"""Running PyTorch Lightning's own objects. Nothing here imports Lightning, and nothing here is for users to import."""

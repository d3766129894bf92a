"""What an exact resume needs beyond the weights, the optimizers and the generators."""

"""What keeps a model from being misused: the leak guard, and the checks that data suit a model."""

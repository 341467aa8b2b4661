"""Setting up and running one training run."""

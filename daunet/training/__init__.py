"""`BaseTrainer`, the engine that runs every trainer, and its data loading, losses, optimisers and model selection."""

"""The built-in trainers, one module per method, and the registry that finds trainers by name."""

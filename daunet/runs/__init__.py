"""Training runs: options are resolved into a `RunConfig`, which is executed and scored in its run directory."""

"""`daunet_demo` and its simulated phantoms."""

"""The transforms from a scan to the network's input, and the cache of preprocessed training cases."""

"""Experiment planning: from a dataset's fingerprint and a device to the preprocessing, network, patch and batch."""

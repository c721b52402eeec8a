"""The model file and the inference pipeline, from a scan to its mask. Neither needs the trainer's class."""

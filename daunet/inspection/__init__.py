"""`daunet_inspect`: how the domains of a dataset differ, measured on their training images only."""

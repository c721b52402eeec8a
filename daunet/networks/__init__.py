"""The 2D and 3D U-Net, the encoding of labels as its output channels, and domain classifiers on its features."""

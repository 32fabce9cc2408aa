"""File input and output: tensors, images, audio, labels, datasets and TFLite metadata."""

"""LiteRT and tflite-micro, run in a worker process."""

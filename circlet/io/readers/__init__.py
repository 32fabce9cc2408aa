"""One reader for each file format. Readers know nothing of the model; `circlet.io.inputs` does."""

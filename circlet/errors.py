"""The exception types that a model or an input can cause."""


class CircletError(Exception):
    """The base class of every error that a model or an input can cause."""


class ModelError(CircletError):
    """The file is not a valid model."""


class UnsupportedError(ModelError):
    """The model uses an operator, a type or a feature that circlet does not support."""


class LimitError(CircletError):
    """A model or an input exceeds one of the `Limits`."""


class InputError(CircletError):
    """An input, or an argument that describes one, is invalid for the model."""


class RunError(CircletError):
    """The input data caused an error during inference, such as an index out of range."""

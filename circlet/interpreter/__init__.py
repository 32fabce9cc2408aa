"""Runs a model: lowers its subgraphs to programs, compiles them with an engine, and holds its state."""

from circlet.interpreter.engines import ENGINES
from circlet.interpreter.hooks import Hook, OperatorCall
from circlet.interpreter.interpreter import Interpreter, LoweredModel, load
from circlet.interpreter.outputs import Outputs
from circlet.interpreter.ports import Port
from circlet.interpreter.signatures import EntryPoint
from circlet.interpreter.support import unsupported

__all__ = [
    "ENGINES",
    "EntryPoint",
    "Hook",
    "Interpreter",
    "LoweredModel",
    "OperatorCall",
    "Outputs",
    "Port",
    "load",
    "unsupported",
]

"""Loads the model for a subcommand that runs it."""

from pathlib import Path

from circlet.cli.terminal import print_stderr
from circlet.interpreter import Interpreter, load


def load_interpreter(path: Path, engine: str, threads: int, arithmetic: str = "litert") -> Interpreter:
    """Load a model, and warn if the native engine is unavailable.

    Compilation is deferred to the first call, when the input shapes are known.
    """
    interpreter = load(path, engine, threads, arithmetic, prepare=False)
    if interpreter.engine != engine:
        from circlet.codegen.compiler import get_unavailable_reason

        print_stderr(
            f"using the slower NumPy engine, because llvmlite is unusable: {get_unavailable_reason()}"
        )
    return interpreter

"""Finds the operators, types and fields of a model that circlet does not support, without running it."""

from collections.abc import Collection, Iterable

from circlet.codegen.compiler import run_cached_check
from circlet.diagnostics import ErrorLocation, quote_name
from circlet.errors import ModelError, UnsupportedError
from circlet.interpreter.call_graph import iterate_reachable_operators
from circlet.interpreter.dispatch import find_kernel, get_custom_code, load_registry
from circlet.schema import Model, ModelSource, Signature, read_model


def unsupported(model: Model | ModelSource, custom_operators: Collection[str] = ()) -> list[str]:
    """List the unsupported operators, types and fields that any signature uses. Nothing is run."""
    if not isinstance(model, Model):
        try:
            model = read_model(model)
        except UnsupportedError as error:
            return [str(error)]
    features = find_unsupported(model, None, custom_operators)
    for signature in model.signatures:
        features += _find_intermediate_inputs(model, signature)
    return features


def is_fully_supported(model: Model, custom_operators: Collection[str]) -> bool:
    """Return whether `unsupported` finds nothing. The cache remembers it, so that no kernel is imported."""
    description = f"supported {model.digest} {sorted(custom_operators)}"
    return model.digest is not None and run_cached_check(
        description, lambda: not unsupported(model, custom_operators)
    )


def find_unsupported(
    model: Model, root_indices: Iterable[int] | None, custom_operators: Collection[str]
) -> list[str]:
    """List the unsupported features of the subgraphs `root_indices` and their callees, without repeats.

    With `root_indices=None`, the roots are the first subgraph and those of the signatures.
    """
    features = list(model.unknown_fields)
    for operator, graph in iterate_reachable_operators(model, root_indices):
        try:
            if get_custom_code(operator) not in custom_operators:
                find_kernel(operator, graph.tensors)
        except UnsupportedError as error:
            features.append(str(error))
            continue
        except ModelError:
            pass  # lowering reports a malformed operator, with its location
        for index in operator.inputs:
            if index >= 0 and index not in graph.initialized_tensors:
                tensor = ErrorLocation("tensor", index, graph.tensors[index].name)
                features.append(
                    f"the uninitialized {tensor}, which {quote_name(operator.name)} reads and nothing writes"
                )
    return list(dict.fromkeys(features))


def find_unsupported_in_signature(
    model: Model, signature: Signature | None, custom_operators: Collection[str] = ()
) -> list[str]:
    """List the unsupported features of one signature, or of the first subgraph if `signature` is None."""
    features = find_unsupported(model, [signature.subgraph if signature else 0], custom_operators)
    return features + _find_intermediate_inputs(model, signature) if signature else features


def _find_intermediate_inputs(model: Model, signature: Signature) -> list[str]:
    subgraph_inputs = set(model.subgraphs[signature.subgraph].inputs)
    return [
        f"the signature input {quote_name(name)}, which is not an input of its subgraph"
        for name, index in signature.inputs.items()
        if index not in subgraph_inputs
    ]


def has_unresolved_custom_operator(
    model: Model, subgraph_index: int, custom_operators: Collection[str]
) -> bool:
    """Return whether the subgraph can run a custom operator that has neither a kernel nor a function."""
    for operator, _ in iterate_reachable_operators(model, [subgraph_index]):
        code = get_custom_code(operator)
        if code is not None and code not in custom_operators and operator.name not in load_registry():
            return True
    return False


def format_unsupported(features: Iterable[str], subject: str = "the model") -> str:
    return f"{subject} has unsupported operators or features: {', '.join(features)}"


class SignatureSupport:
    """Tells which signatures of a model can run. The signature None stands for the first subgraph."""

    def __init__(self, model: Model, custom_operators: Collection[str], *, uses_cache: bool = False) -> None:
        """Raise an UnsupportedError if neither a signature nor the first subgraph can run."""
        self._model = model
        self._custom_operators = custom_operators
        is_supported = uses_cache and is_fully_supported(model, custom_operators)
        self._model_features = [] if is_supported else unsupported(model, custom_operators)
        self._features_by_key: dict[str | None, list[str]] = {}
        if not any(map(self.is_supported, (None, *model.signatures))):
            raise UnsupportedError(format_unsupported(self._model_features))

    def _find_features(self, signature: Signature | None) -> list[str]:
        if not self._model_features:
            return []
        key = signature.key if signature else None
        if key not in self._features_by_key:
            self._features_by_key[key] = find_unsupported_in_signature(
                self._model, signature, self._custom_operators
            )
        return self._features_by_key[key]

    def is_supported(self, signature: Signature | None) -> bool:
        return not self._find_features(signature)

    def require_supported(self, signature: Signature | None) -> None:
        if features := self._find_features(signature):
            subject = f"signature {quote_name(signature.key)}" if signature else "the first subgraph"
            keys = [quote_name(other.key) for other in self._model.signatures if self.is_supported(other)]
            hint = f"; signatures that can run: {', '.join(keys)}" if keys else ""
            raise UnsupportedError(format_unsupported(features, subject) + hint)

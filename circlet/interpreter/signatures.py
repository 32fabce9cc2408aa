"""Looks up a model's signatures, names their ports, and binds a caller's arguments to the inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from circlet.diagnostics import quote_name
from circlet.errors import InputError
from circlet.interpreter.outputs import Names
from circlet.interpreter.ports import Port
from circlet.schema import Model, Signature, Tensor


def get_signature(model: Model, key: str) -> Signature:
    """Return the signature with `key`, or raise an InputError that lists the model's keys."""
    for signature in model.signatures:
        if signature.key == key:
            return signature
    keys = ", ".join(quote_name(signature.key) for signature in model.signatures) or "none"
    raise InputError(f"the model has no signature {quote_name(str(key))}; available signatures: {keys}")


def find_main_signature(model: Model) -> Signature | None:
    """Return the first signature that runs the first subgraph, if there is one."""
    return next((signature for signature in model.signatures if signature.subgraph == 0), None)


class EntryPoint:
    """The ports of a signature, or of the first subgraph, in the subgraph's order.

    Intermediate tensors that a signature lists as outputs follow the subgraph's outputs.
    """

    def __init__(self, model: Model, signature: Signature | None = None) -> None:
        self.key = signature.key if signature else None
        self.subgraph = signature.subgraph if signature else 0
        graph = model.subgraphs[self.subgraph]
        self.intermediate_outputs = graph.find_intermediate_outputs(signature) if signature else ()
        alias_source = signature or find_main_signature(model) or Signature("", 0, {}, {})
        prefer_aliases = signature is not None
        self.inputs, self._input_names = _make_ports(
            graph.tensors, graph.inputs, alias_source.inputs, prefer_aliases
        )
        self.outputs, self.output_names = _make_ports(
            graph.tensors, graph.outputs + self.intermediate_outputs, alias_source.outputs, prefer_aliases
        )

    def __repr__(self) -> str:
        return f"EntryPoint({self.key!r}, inputs={self.inputs}, outputs={self.outputs})"

    def find_input_index(self, name: str) -> int:
        """Return the index in `inputs` for a tensor's name, or for the name that a signature gives it."""
        if name not in self._input_names.indices:
            raise InputError(f"the model has no input {quote_name(str(name))}; {self._format_inputs()}")
        return self._input_names.indices[name]

    def bind_arguments(self, arguments: Sequence[Any], keyword_arguments: Mapping[str, Any]) -> list[Any]:
        """Return one value for each input, from positional arguments, keywords, or a single mapping."""
        input_count = len(self.inputs)
        if not keyword_arguments and 0 < len(arguments) == input_count and type(arguments[0]) is np.ndarray:
            return list(arguments)
        named_values = list(keyword_arguments.items())
        if len(arguments) == 1 and isinstance(arguments[0], Mapping):
            named_values += arguments[0].items()
            arguments = []
        if len(arguments) > input_count:
            raise InputError(f"too many inputs: got {len(arguments)}; {self._format_inputs()}")
        values = dict(enumerate(arguments))
        for name, value in named_values:
            index = self.find_input_index(name)
            if index in values:
                raise InputError(f"got multiple values for input {quote_name(self.inputs[index].name)}")
            values[index] = value
        for index, port in enumerate(self.inputs):
            if index not in values:
                raise InputError(f"input {quote_name(port.name)} is missing; {self._format_inputs()}")
        return [values[index] for index in range(input_count)]

    def _format_inputs(self) -> str:
        inputs = ", ".join(f"{quote_name(port.name)} {port.format_type()}" for port in self.inputs)
        return f"expected inputs: {inputs or 'none'}"


def _make_ports(
    tensors: Sequence[Tensor], tensor_indices: Sequence[int], aliases: Mapping[str, int], prefer_aliases: bool
) -> tuple[tuple[Port, ...], Names]:
    """Return a port for each tensor index, and the table of their names.

    `aliases` maps a signature's names to tensor indices. With `prefer_aliases` those are the primary names,
    and otherwise the tensors' names are. An empty or colliding primary name gets the suffix "#<port index>".
    """
    preferred_names = {index: name for name, index in aliases.items()} if prefer_aliases else {}
    port_index_by_name: dict[str, int] = {}
    ports = []
    for port_index, tensor_index in enumerate(tensor_indices):
        name = preferred_names.get(tensor_index, tensors[tensor_index].name)
        reserved_names = aliases if prefer_aliases and tensor_index not in preferred_names else ()
        while not name or name in port_index_by_name or name in reserved_names:
            name = f"{name}#{port_index}"
        port_index_by_name[name] = port_index
        ports.append(Port(name, tensor_index, tensors[tensor_index]))
    primary_names = tuple(port_index_by_name)

    port_index_by_tensor = {tensor_index: index for index, tensor_index in enumerate(tensor_indices)}
    tensor_names = ((tensors[index].name, index) for index in tensor_indices)
    for name, tensor_index in (*aliases.items(), *tensor_names):
        if tensor_index in port_index_by_tensor:
            port_index_by_name.setdefault(name, port_index_by_tensor[tensor_index])
    return tuple(ports), Names(primary_names, port_index_by_name)

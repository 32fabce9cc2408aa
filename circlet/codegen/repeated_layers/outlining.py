"""Replaces each run of repeated layers with calls of one schedule.

A constant that differs among the instances is opaque to the passes, so whatever they decide holds for all.
If one of them needs its contents, as for the multipliers of a quantized layer, the run is left as it is.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from circlet.codegen.abi import is_native_dtype
from circlet.codegen.passes.attention.cache_bounds import add_bound_state, get_bounded_caches
from circlet.codegen.plan.layer_calls import LayerCall, RepeatedLayer
from circlet.codegen.plan.scheduler import schedule_program
from circlet.codegen.repeated_layers.matching import Layer, find_repeated_layers
from circlet.codegen.targets import Target
from circlet.ir import Array, Program, Value, placeholder, reapply, use_source_location
from circlet.ir.ops.control_flow import apply_and_unpack
from circlet.ir.varying_constants import ConstantContentsRequired, VaryingArray

type Bindings = tuple[Value, ...]  # the counterparts of one value, in each instance
type PassRunner = Callable[[Program], Program]


class _Outline(NamedTuple):
    instances: Sequence[Layer]
    layer: RepeatedLayer
    inputs: list[Bindings]
    outputs: list[Bindings]
    bounded_caches: tuple[tuple[int, int], ...]  # each has one more input and one more output, for its bound


def _have_equal_contents(left: Value, right: Value) -> bool:
    """Compare the first few elements first, since weights are large and nearly always differ."""
    assert left.data is not None and right.data is not None
    return left is right or all(
        left.data.flat[:count].tobytes() == right.data.flat[:count].tobytes() for count in (64, None)
    )


def _merge_constants(constants: Bindings) -> Value:
    first = constants[0]
    if not is_native_dtype(first.dtype):
        raise ConstantContentsRequired
    if all(_have_equal_contents(first, other) for other in constants[1:]):
        return first
    varying = VaryingArray(first.shape, first.dtype, tuple(item.constant_source for item in constants))
    return Value(first.shape, first.dtype, data=cast(Array, varying))


def _build_layer_program(
    instances: Sequence[Layer], use_counts: Counter[Value]
) -> tuple[Program, list[Bindings], list[Bindings]]:
    """Return the program that is common to `instances`, and the bindings of its inputs and outputs."""
    values: dict[Bindings, Value] = {}
    inputs, internal_use_counts = list[Bindings](), Counter[Bindings]()
    computed = list(zip(*instances, strict=True))
    for bindings in computed:
        first, operands = bindings[0], list(zip(*(value.operands for value in bindings), strict=True))
        internal_use_counts.update(operands)
        with use_source_location(first.source_location):
            for operand in operands:
                if operand in values:
                    continue
                if operand[0].data is None:
                    inputs.append(operand)
                    values[operand] = placeholder(operand[0].shape, operand[0].dtype)
                else:
                    values[operand] = _merge_constants(operand)
            values[bindings] = Value(
                first.shape, first.dtype, first.primitive, tuple(values[item] for item in operands)
            )
    outputs = [
        bindings
        for bindings in computed
        if any(use_counts[value] > internal_use_counts[bindings] for value in bindings)
    ]
    return (
        Program(tuple(values[item] for item in inputs), tuple(values[item] for item in outputs)),
        inputs,
        outputs,
    )


def _compile_layer(
    instances: Sequence[Layer], program: Program, run_passes: PassRunner, target: Target
) -> _Outline | None:
    use_counts = Counter([*program.results, *(item for value in program.values for item in value.operands)])
    try:
        body, inputs, outputs = _build_layer_program(instances, use_counts)
        if not all(is_native_dtype(value.dtype) and value.size for value in (*body.inputs, *body.outputs)):
            return None
        lowered = run_passes(body)
        schedule = schedule_program(Program(tuple(lowered.parameters), tuple(lowered.results)), target)
    except ConstantContentsRequired:
        return None
    parameters, results = set(program.parameters), set(program.results)
    for input_index, output_index in (*schedule.in_place_pairs, *get_bounded_caches(lowered)):
        if not (parameters.issuperset(inputs[input_index]) and results.issuperset(outputs[output_index])):
            return None  # an update that spans layers is in place only if they are scheduled together
    shared_inputs = frozenset(index for index, bindings in enumerate(inputs) if len(set(bindings)) == 1)
    return _Outline(
        instances, RepeatedLayer(schedule, shared_inputs), inputs, outputs, get_bounded_caches(lowered)
    )


class _CallInserter:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._rewritten: dict[Value, Value] = {}
        self._bound_state: list[tuple[Value, Value]] = []
        self._bounded_caches: list[tuple[int, int]] = []

    def _get_rewritten(self, value: Value) -> Value:
        return self._rewritten.get(value, value)

    def _insert_call(self, outline: _Outline, instance: int) -> None:
        counterparts = zip(outline.instances[0], outline.instances[instance], strict=True)
        call = LayerCall(
            outline.layer, instance, {a.source_location: b.source_location for a, b in counterparts}
        )
        inputs, outputs = (
            [bindings[instance] for bindings in items] for items in (outline.inputs, outline.outputs)
        )
        bounds = [
            placeholder(item.shape, item.dtype) for item in outline.layer.schedule.inputs[len(inputs) :]
        ]
        results = apply_and_unpack(call, [*map(self._get_rewritten, inputs), *bounds])
        self._rewritten.update(zip(outputs, results, strict=False))
        self._bound_state += zip(bounds, results[len(outputs) :], strict=True)
        self._bounded_caches += [
            (
                self._program.parameters.index(inputs[input_index]),
                self._program.results.index(outputs[output_index]),
            )
            for input_index, output_index in outline.bounded_caches
        ]

    def rewrite_program(self, outlines: Sequence[_Outline]) -> Program:
        calls = {layer[0]: (item, index) for item in outlines for index, layer in enumerate(item.instances)}
        outlined = {value for item in outlines for layer in item.instances for value in layer}
        for value in self._program.values:
            if value in calls or (value.primitive and value not in outlined):
                with use_source_location(value.source_location):
                    if value in calls:
                        self._insert_call(*calls[value])
                    else:
                        self._rewritten[value] = reapply(
                            value, tuple(map(self._get_rewritten, value.operands))
                        )
        rewritten = self._program.replace_results(list(map(self._get_rewritten, self._program.results)))
        return add_bound_state(rewritten, self._bound_state, self._bounded_caches)


def outline_repeated_layers(program: Program, run_passes: PassRunner, target: Target) -> Program:
    candidates = (_compile_layer(run, program, run_passes, target) for run in find_repeated_layers(program))
    outlines = [outline for outline in candidates if outline]
    return _CallInserter(program).rewrite_program(outlines) if outlines else program

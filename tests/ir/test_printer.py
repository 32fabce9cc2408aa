"""The text format of the IR."""

from textwrap import dedent

import numpy as np
import pytest

from circlet import ir
from circlet.ir.printer import describe_primitive, format_program


def test_program_lists_parameters_constants_locations_and_state():
    x, state = ir.placeholder((2, 3), np.int8), ir.placeholder((2, 1), np.int32)
    with ir.use_source_location("operator 0 (SUM)"):
        sums = (x.cast(np.int32) * np.arange(6, dtype=np.int32).reshape(2, 3)).sum(1, keepdims=True)
    with ir.use_source_location("operator 1 (ADD)"):
        updated_state = state + 1
    assert format_program(ir.Program((x,), (sums,), ((state, updated_state),))) == dedent("""\
        %0 = parameter : int8[2, 3]
        %1 = parameter : int32[2, 1]
        # operator 0 (SUM)
        %2 = cast(%0) : int32[2, 3]
        %3 = constant : int32[2, 3]
        %4 = mul(%2, %3) : int32[2, 3]
        %5 = reduce(%4, kind=sum, axes=(1,)) : int32[2, 1]
        %6 = constant [1] : int32[]
        # operator 1 (ADD)
        %7 = add(%1, %6) : int32[2, 1]
        update %1 = %7
        return %5
    """)


def test_loop_body_is_indented_below_the_loop():
    x = ir.placeholder((2,), np.float32)
    results = ir.build_loop(lambda iteration, carried: [-carried, iteration], [x], 3)
    assert format_program(ir.Program((x,), tuple(results))) == dedent("""\
        %0 = parameter : float32[2]
        %1 = loop(%0, carried_count=1, trip_count=3) : (float32[2], int32[3])
            %0 = parameter : int32[]
            %1 = parameter : float32[2]
            %2 = neg(%1) : float32[2]
            return %2, %0
        %2 = get_result(%1, index=0) : float32[2]
        %3 = get_result(%1, index=1) : int32[3]
        return %2, %3
    """)


@pytest.mark.parametrize(
    ("build_value", "expected"),
    [
        (lambda x: x[:, ::-2], "slice(%0, ranges=[0:1:1, 3:-1:-2, 0:4:1, 0:2:1]) : int32[1, 2, 4, 2]"),
        (lambda x: x.transpose(0, 3, 1, 2), "transpose(%0, axes=(0, 3, 1, 2))"),
        (lambda x: ir.concat([x, x], -1), "concat(%0, %0, axis=3)"),
        (lambda x: x.take(np.int32([0]), 2), "gather(%0, %1, axis=2)"),
        (lambda x: ir.pad(x, [(0, 1)] * 4), "pad(%0, %1, widths=((0, 1), (0, 1), (0, 1), (0, 1)))"),
        (lambda x: ir.rescale(x, 0.5, "q15"), "rescale(%0, %1, %2, rounding=q15)"),
        (lambda x: ir.check_all(x, x < x, "two\nlines"), r"check(%0, %1, message='two\nlines')"),
        (lambda x: ir.call_host(abs, [x], [((5,), np.int8)])[0], "host(%0) : (int8[5])"),
        (
            lambda x: ir.pool("max", x, (2, 3), stride=(2, 1)),
            "window(%0, kind=max, size=(2, 3), stride=(2, 1), dilation=(1, 1))",
        ),
        (
            lambda x: ir.convolve(x, ir.constant(np.ones((1, 2, 2, 1, 1), np.int8)), dilation=(3, 1)),
            "contract(%0, %1, size=(2, 1), stride=(1, 1), dilation=(3, 1), groups=2)",
        ),
    ],
)
def test_attributes_of_primitive_are_printed(build_value, expected):
    x = ir.placeholder((1, 4, 4, 2), np.int32)
    assert expected in format_program(ir.Program((x,), (build_value(x),)))


def test_unregistered_primitive_raises_type_error():
    with pytest.raises(TypeError, match="no text format"):
        describe_primitive(ir.Primitive())

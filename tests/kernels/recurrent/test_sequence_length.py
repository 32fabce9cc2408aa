"""One compiled program runs a recurrent operator on sequences of any length."""

import pytest

import circlet
from tests.kernels.recurrent.lstm_models import SEQUENCE_LSTM, build_float_lstm, build_integer_lstm
from tests.support import assert_arrays_match, make_random_array


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("precision", ["float", "dynamic_range", "integer"])
def test_lstm_is_compiled_once_for_all_lengths(precision, time_major, compile_spy):
    if precision == "integer":
        model = build_integer_lstm(SEQUENCE_LSTM, "projection", time_major)
    else:
        model = build_float_lstm(SEQUENCE_LSTM, precision, "projection", time_major)
    net, numpy_net = circlet.load(model, prepare=False), circlet.load(model, "numpy")
    [port] = net.inputs
    for length in 11, 23, 9, 40:
        shape = list(port.shape)
        shape[0 if time_major else 1] = length
        x = make_random_array(shape, port.dtype)
        assert_arrays_match(list(net.run(x, resize=True)), list(numpy_net.run(x, resize=True)))
    assert compile_spy.call_count == 1

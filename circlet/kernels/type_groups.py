"""Sets of tensor type names, for kernel registration and type checks."""

FLOAT32 = frozenset({"float32"})
FLOAT_TYPES = FLOAT32 | {"float16", "bfloat16"}  # all are computed in float32
ALL_FLOAT_TYPES = FLOAT_TYPES | {"float64"}
COMPLEX_TYPES = frozenset({"complex64", "complex128"})
BOOL = frozenset({"bool"})
BYTE_TYPES = frozenset({"int8", "uint8"})
QUANTIZED_TYPES = BYTE_TYPES | {"int16"}
INDEX_TYPES = frozenset({"int32", "int64"})
INTEGER_TYPES = QUANTIZED_TYPES | INDEX_TYPES | {"uint16", "uint32", "uint64"}
NUMERIC_TYPES = INTEGER_TYPES | ALL_FLOAT_TYPES
ALL_TYPES = NUMERIC_TYPES | COMPLEX_TYPES | BOOL | {"string", "int4", "uint4", "int2"}
UNTYPED = frozenset({"any"})  # the operator has one kernel, which is not selected by a tensor type

"""Symbolic sizes, with which one compiled program serves many input shapes.

A `SymbolicSize` is a polynomial over non-negative atoms, and stands wherever an `int` dimension can. A
program is traced for one sample value of each symbol. A comparison that the bounds of the symbols do not
decide is decided by the sample, and recorded as a guard: the program is valid for the values that satisfy all
guards. Converting a size to `int` raises `SpecializationRequired`, and the caller traces again with a static
size.
"""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NoReturn

import numpy as np

type _Monomial = tuple[Atom, ...]
type _Terms = tuple[tuple[_Monomial, int], ...]  # sorted, each with its nonzero coefficient

UNBOUNDED = 1 << 62


class SpecializationRequired(BaseException):
    """The code that is being traced needs the value of `symbols`."""

    def __init__(self, symbols: set[Symbol]) -> None:
        self.symbols = symbols


class Atom:
    """A non-negative factor of a polynomial. Atoms are equal if their text is."""

    integer_function: ClassVar[Callable[..., int]]  # `rebuild` for two operands that are not symbolic

    def __init__(self, text: str, low: int, high: int, operands: tuple[int, ...] = ()) -> None:
        self.text, self.low, self.high, self.operands = text, low, high, operands

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.text == other.text

    def __lt__(self, other: Atom) -> bool:
        return self.text < other.text

    def to_size(self) -> int:
        return _make_size({(self,): 1})

    def rebuild(self, *operands: int) -> int:
        """Apply this atom's function to other operands."""
        raise NotImplementedError


class Symbol(Atom):
    """A variable. Its value is bound before a call, or, if `is_runtime`, computed during the call."""

    def __init__(
        self, name: str, low: int = 0, maximum: int = UNBOUNDED, *, is_runtime: bool = False
    ) -> None:
        super().__init__(name, low, get_bounds(maximum)[1])
        self.maximum, self.is_runtime = maximum, is_runtime  # `maximum` may be symbolic


class FloorDivision(Atom):
    integer_function = staticmethod(operator.floordiv)

    def __init__(self, numerator: int, denominator: int) -> None:
        (low, high), (min_divisor, max_divisor) = get_bounds(numerator), get_bounds(denominator)
        bounds = max(low, 0) // max_divisor, high if high == UNBOUNDED else high // max(min_divisor, 1)
        super().__init__(f"floor(({numerator}) / ({denominator}))", *bounds, (numerator, denominator))

    def rebuild(self, *operands: int) -> int:
        return operands[0] // operands[1]


class Maximum(Atom):
    integer_function = staticmethod(max)

    def __init__(self, left: int, right: int) -> None:
        low, high = map(max, get_bounds(left), get_bounds(right), strict=True)
        super().__init__(f"max({left}, {right})", low, high, (left, right))

    def rebuild(self, *operands: int) -> int:
        return get_maximum(*operands)


class Minimum(Atom):
    integer_function = staticmethod(min)

    def __init__(self, left: int, right: int) -> None:
        low, high = map(min, get_bounds(left), get_bounds(right), strict=True)
        super().__init__(f"min({left}, {right})", max(low, 0), high, (left, right))

    def rebuild(self, *operands: int) -> int:
        return get_minimum(*operands)


@dataclass
class Guards:
    """The conditions under which a traced program is valid."""

    ranges: dict[int, tuple[int, int]] = field(default_factory=dict)  # inclusive, by size
    nonzero: set[int] = field(default_factory=set)

    def intersect(self, other: Guards) -> Guards:
        ranges = dict(self.ranges)
        for size, (low, high) in other.ranges.items():
            own_low, own_high = ranges.get(size, (low, high))
            ranges[size] = max(low, own_low), min(high, own_high)
        return Guards(ranges, self.nonzero | other.nonzero)

    def accepts(self, evaluate: Callable[[int], int]) -> bool:
        in_range = all(low <= evaluate(size) <= high for size, (low, high) in self.ranges.items())
        return in_range and all(map(evaluate, self.nonzero))


@dataclass
class SizeEnvironment:
    """The sample values of the symbols, and the guards that tracing has recorded.

    While "lowering", `==` is exact. While "compiling", sizes that are not provably equal count as unequal
    with no guard, since a compiler's general case also covers equal sizes. While "evaluating", sizes are
    their sample values.
    """

    samples: dict[Symbol, int]
    phase: Literal["lowering", "compiling", "evaluating"] = "lowering"
    guards: Guards = field(default_factory=Guards)

    @contextmanager
    def activate(self) -> Iterator[None]:
        with _environment.set(self):
            yield


_environment: ContextVar[SizeEnvironment] = ContextVar("size_environment")


def get_size_environment() -> SizeEnvironment:
    """Return the active environment, or an empty one."""
    return _environment.get(None) or SizeEnvironment({})


def _get_terms(size: Any) -> _Terms:
    return size.terms if isinstance(size, SymbolicSize) else (((), int(size)),) if size else ()


def _make_size(coefficients: Mapping[_Monomial, int]) -> int:
    terms = tuple(sorted(term for term in coefficients.items() if term[1]))
    return SymbolicSize(terms) if terms and terms[-1][0] else terms[0][1] if terms else 0


def _make_atom_size(atom: Atom) -> int:
    return atom.low if atom.low == atom.high else atom.to_size()


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer | SymbolicSize)


def _integer_operator(function: Callable[[Any, Any], Any], *, swapped: bool = False) -> Any:
    def method(self: SymbolicSize, other: object) -> Any:
        if _is_integer(other):
            return function(other, self) if swapped else function(self, other)
        return self.specialize() if isinstance(other, float | np.generic | np.ndarray) else NotImplemented

    return method


def _add(left: int, right: int, sign: int = 1) -> int:
    coefficients = dict(_get_terms(left))
    for monomial, coefficient in _get_terms(right):
        coefficients[monomial] = coefficients.get(monomial, 0) + sign * coefficient
    return _make_size(coefficients)


def _subtract(left: int, right: int) -> int:
    return _add(left, right, -1)


def _multiply(left: int, right: int) -> int:
    coefficients: dict[_Monomial, int] = {}
    for left_monomial, left_coefficient in _get_terms(left):
        for right_monomial, right_coefficient in _get_terms(right):
            monomial = tuple(sorted(left_monomial + right_monomial))
            coefficients[monomial] = coefficients.get(monomial, 0) + left_coefficient * right_coefficient
    return _make_size(coefficients)


def _get_leading_term(terms: _Terms) -> tuple[_Monomial, int]:
    return max(terms, key=lambda term: (len(term[0]), term[0]))


def divide_polynomials(numerator: int, denominator: int) -> tuple[int, int]:
    """Return (q, r) with numerator = q * denominator + r, by long division. `r` may be out of range."""
    leading_monomial, leading_coefficient = _get_leading_term(_get_terms(denominator))
    quotient = remainder = 0
    while terms := _get_terms(numerator):
        monomial, coefficient = _get_leading_term(terms)
        factors = list(monomial)
        for atom in leading_monomial:
            if atom in factors:
                factors.remove(atom)
        is_divisible = len(factors) + len(leading_monomial) == len(monomial)
        multiple = coefficient // leading_coefficient if is_divisible else 0
        partial_quotient = _make_size({tuple(factors): multiple})
        partial_remainder = _make_size({monomial: coefficient - multiple * leading_coefficient})
        quotient, remainder = quotient + partial_quotient, remainder + partial_remainder
        numerator = numerator - partial_quotient * denominator - partial_remainder
    return quotient, remainder


def _floor_divide(numerator: int, denominator: int) -> int:
    if not denominator:
        raise ZeroDivisionError
    if denominator < 0:
        numerator, denominator = -numerator, -denominator
    if is_symbolic(numerator) and all(factor < 0 for monomial, factor in _get_terms(numerator) if monomial):
        return -((denominator - 1 - numerator) // denominator)
    quotient, remainder = divide_polynomials(numerator, denominator)
    if is_symbolic(denominator):
        if not _get_terms(remainder):
            return quotient
        if not is_runtime(numerator) and numerator < 0:
            return -((denominator - 1 - numerator) // denominator)
        return _make_atom_size(FloorDivision(numerator, denominator))
    if not is_symbolic(remainder):
        return quotient
    offset, variable_part = split_constant(remainder)
    common_factor = math.gcd(int(denominator), *(factor for _, factor in _get_terms(variable_part)))
    if common_factor > 1:
        reduced = divide_polynomials(variable_part, common_factor)[0] + offset // common_factor
        return quotient + reduced // (denominator // common_factor)
    match _get_terms(variable_part):
        case [((FloorDivision(operands=(inner_numerator, inner_denominator)),), 1)]:
            return quotient + (inner_numerator + offset * inner_denominator) // (
                inner_denominator * denominator
            )
    return quotient + _make_atom_size(FloorDivision(remainder, int(denominator)))


def _compute_remainder(numerator: int, denominator: int) -> int:
    return numerator - numerator // denominator * denominator


def _normalize_condition(size: int) -> tuple[int, int, int]:
    """Return (factor, key, offset) with size = factor * key + offset. Related conditions share a key."""
    offset, variable_part = split_constant(size)
    terms = _get_terms(variable_part)
    factor = math.gcd(*(coefficient for _, coefficient in terms)) * (1 if terms[0][1] > 0 else -1)
    return factor, _make_size({monomial: coefficient // factor for monomial, coefficient in terms}), offset


def _get_guarded_bounds(size: int) -> tuple[int, int]:
    """Return bounds on `size` that hold wherever the guards do."""
    low, high = get_bounds(size)
    if is_symbolic(size) and (ranges := get_size_environment().guards.ranges):
        factor, key, offset = _normalize_condition(size)
        if key in ranges:
            guarded_low, guarded_high = sorted(factor * end + offset for end in ranges[key])
            return max(low, guarded_low), min(high, guarded_high)
    return low, high


def _guard_non_negative(size: int) -> None:
    factor, key, offset = _normalize_condition(size)
    ranges = get_size_environment().guards.ranges
    low, high = ranges.get(key, (-UNBOUNDED, UNBOUNDED))
    ranges[key] = (max(low, -(offset // factor)), high) if factor > 0 else (low, min(high, offset // -factor))


def assume_non_negative(size: int) -> bool:
    """Return True if size >= 0 is provable, or holds for the sample and is now guarded.

    False adds no guard.
    """
    if not isinstance(size, SymbolicSize):
        return size >= 0
    if get_bounds(size)[0] >= 0 or _get_guarded_bounds(size)[0] >= 0:
        return True
    if size.is_runtime or get_sample(size) < 0:
        return False
    _guard_non_negative(size)
    return True


def _is_at_least(left: int, right: int) -> bool:
    difference = left - right
    if get_size_environment().phase == "evaluating":
        return get_sample(difference) >= 0
    if assume_non_negative(difference):
        return True
    if assume_non_negative(-1 - difference):
        return False
    raise TypeError(f"the sign of {difference} is known only at run time")


def _is_equal(left: int, right: int) -> bool:
    difference, environment = left - right, get_size_environment()
    if not isinstance(difference, SymbolicSize) or environment.phase == "evaluating":
        return get_sample(difference) == 0
    low, high = _get_guarded_bounds(difference)
    if low > 0 or high < 0 or low == high or difference.is_runtime:
        return low == high == 0
    is_lowering = environment.phase == "lowering"
    if get_sample(difference):
        if is_lowering:
            environment.guards.nonzero.add(difference)
        return False
    if not (is_symbolic(left) and is_symbolic(right)):
        if not is_lowering:
            return False
        if all(isinstance(atom, Symbol) for atom in difference.atoms):
            raise SpecializationRequired(difference.symbols)
    _guard_non_negative(difference)
    _guard_non_negative(-difference)
    return True


if TYPE_CHECKING:
    _Integer = int
else:  # C code would read the value of an `int` subclass without a call to `__index__`
    _Integer = object


class SymbolicSize(_Integer):
    """A polynomial that is not constant. Arithmetic returns an `int` for one that is."""

    __array_ufunc__ = None  # makes NumPy defer to the reflected operators

    def __init__(self, terms: _Terms) -> None:
        self.terms = terms

    def __reduce__(self) -> tuple[type, tuple[_Terms]]:
        return SymbolicSize, (self.terms,)

    @cached_property
    def _text(self) -> str:
        products = (
            "*".join([str(factor)] * (factor != 1 or not monomial) + [atom.text for atom in monomial])
            for monomial, factor in (*self.terms[1:], self.terms[0])
        )
        return " + ".join(products).replace("+ -", "- ")

    @cached_property
    def atoms(self) -> list[Atom]:
        return list(dict.fromkeys(atom for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def symbols(self) -> set[Symbol]:
        nested = (symbol for atom in self.atoms for size in atom.operands for symbol in get_symbols(size))
        return {*nested, *(atom for atom in self.atoms if isinstance(atom, Symbol))}

    @cached_property
    def is_runtime(self) -> bool:
        return any(symbol.is_runtime for symbol in self.symbols)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0.0 if any(atom.high == UNBOUNDED for atom in self.atoms) else 0
        for monomial, coefficient in self.terms:
            least = coefficient * math.prod(atom.low for atom in monomial)
            is_unbounded = any(atom.high == UNBOUNDED for atom in monomial)
            most = coefficient * (math.inf if is_unbounded else math.prod(atom.high for atom in monomial))
            low, high = low + min(least, most), high + max(least, most)
        return int(max(low, -UNBOUNDED)), int(min(high, UNBOUNDED))

    def specialize(self) -> NoReturn:
        raise SpecializationRequired(self.symbols)

    def __repr__(self) -> str:
        return self._text

    def __format__(self, specification: str) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __index__(self) -> int:
        return get_sample(self) if get_size_environment().phase == "evaluating" else self.specialize()

    def __array__(self, *arguments: object, **options: object) -> np.ndarray:
        return np.array(self.__index__())

    def bit_length(self) -> int:
        return int(self).bit_length()

    def __bool__(self) -> bool:
        return not _is_equal(self, 0)

    def __eq__(self, other: Any) -> bool:
        if isinstance(other, SymbolicSize) and self._text == other._text:
            return True
        return _is_equal(self, other) if _is_integer(other) else NotImplemented

    def __neg__(self) -> int:
        return _subtract(0, self)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    __add__ = __radd__ = _integer_operator(_add)
    __mul__ = __rmul__ = _integer_operator(_multiply)
    __sub__, __rsub__ = _integer_operator(_subtract), _integer_operator(_subtract, swapped=True)
    __floordiv__ = _integer_operator(_floor_divide)
    __rfloordiv__ = _integer_operator(_floor_divide, swapped=True)
    __mod__ = _integer_operator(_compute_remainder)
    __rmod__ = _integer_operator(_compute_remainder, swapped=True)
    __divmod__ = _integer_operator(lambda a, b: (a // b, a % b))
    __rdivmod__ = _integer_operator(lambda a, b: (a // b, a % b), swapped=True)
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _integer_operator(lambda size, _: size.specialize())
    __lshift__ = __rlshift__ = __rshift__ = __rrshift__ = __and__ = __rand__ = __truediv__
    __ge__, __le__ = _integer_operator(_is_at_least), _integer_operator(_is_at_least, swapped=True)
    __gt__ = _integer_operator(lambda a, b: _is_at_least(a, b + 1))
    __lt__ = _integer_operator(lambda a, b: _is_at_least(b, a + 1))


def is_symbolic(*sizes: object) -> bool:
    """Return whether any of `sizes` is symbolic."""
    return SymbolicSize in map(type, sizes)


def is_runtime(*sizes: int) -> bool:
    """Return whether any of `sizes` is computed during a call."""
    return any(isinstance(size, SymbolicSize) and size.is_runtime for size in sizes)


def is_same_size(left: int, right: int) -> bool:
    """Compare two sizes as expressions, without a guard. For shortcuts that are valid to omit."""
    return _get_terms(left) == _get_terms(right) if is_symbolic(left, right) else left == right


def is_same_shape(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    if not is_symbolic(*left, *right):
        return left == right
    return len(left) == len(right) and all(map(is_same_size, left, right, strict=True))


def to_size(value: Any) -> int:
    """Convert a NumPy integer to `int`, and keep a symbolic size."""
    return value if isinstance(value, SymbolicSize) else int(value)


def get_symbols(size: int) -> set[Symbol]:
    return size.symbols if isinstance(size, SymbolicSize) else set()


def get_bounds(size: int) -> tuple[int, int]:
    return size.bounds if isinstance(size, SymbolicSize) else (int(size), int(size))


def split_constant(size: int) -> tuple[int, int]:
    """Return the constant term of `size`, and the rest."""
    offset = dict(size.terms).get((), 0) if isinstance(size, SymbolicSize) else size
    return offset, size - offset


def get_maximum(left: int, right: int) -> int:
    """Return the maximum without a guard. At least one of the sizes must be non-negative."""
    low, high = get_bounds(left - right)
    return left if low >= 0 else right if high <= 0 else _make_atom_size(Maximum(left, right))


def get_minimum(left: int, right: int) -> int:
    """Return the minimum without a guard. Both sizes must be non-negative."""
    low, high = get_bounds(left - right)
    return right if low >= 0 else left if high <= 0 else _make_atom_size(Minimum(left, right))


def replace_atoms(size: int, get_replacement: Callable[[Atom], int | None]) -> int:
    """Substitute `get_replacement(atom)` for each atom. Where that is None, substitute in its operands."""
    if not isinstance(size, SymbolicSize):
        return size
    values = {}
    for atom in size.atoms:
        replacement = get_replacement(atom)
        if replacement is None:
            operands = [replace_atoms(operand, get_replacement) for operand in atom.operands]
            replacement = atom.rebuild(*operands) if operands else atom.to_size()
        values[atom] = replacement
    return sum(
        math.prod([values[atom] for atom in monomial], start=factor) for monomial, factor in size.terms
    )


def make_evaluator(values: Mapping[Symbol, int]) -> Callable[[int], int]:
    """Return a function that evaluates sizes, with memoization. A run-time symbol defaults to its maximum."""
    results: dict[str, int] = {symbol.text: value for symbol, value in values.items()}

    def evaluate_atom(atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return evaluate(atom.maximum)
        left, right = atom.operands
        return atom.integer_function(evaluate(left), evaluate(right))

    def evaluate(size: int) -> int:  # written as loops, because each new input shape pays for it
        if type(size) is not SymbolicSize:
            return size
        if (result := results.get(size._text)) is None:
            result = 0
            for atoms, product in size.terms:
                for atom in atoms:
                    if (factor := results.get(atom.text)) is None:
                        factor = results[atom.text] = evaluate_atom(atom)
                    product *= factor
                result += product
            results[size._text] = result
        return result

    return evaluate


def get_sample(size: int) -> int:
    """Return the value of `size` for the samples of the active environment."""
    return make_evaluator(get_size_environment().samples)(size) if isinstance(size, SymbolicSize) else size


def get_upper_bound(size: int) -> int:
    """Replace each run-time symbol with its maximum. `size` must not decrease with any of them."""
    if not is_runtime(size):
        return size
    return replace_atoms(
        size,
        lambda atom: get_upper_bound(atom.maximum) if isinstance(atom, Symbol) and atom.is_runtime else None,
    )


def collect_symbols(sizes: Iterable[int]) -> set[Symbol]:
    return set().union(*map(get_symbols, sizes))

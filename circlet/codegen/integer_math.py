"""Integer rounding for sizes and counts."""


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + denominator - 1) // denominator


def round_up_to_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def round_down_to_power_of_two(count: int) -> int:
    return 1 << (count.bit_length() - 1)

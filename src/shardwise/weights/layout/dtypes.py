"""What the planner knows of each dtype, under torch's names."""

from typing import NamedTuple


class DType(NamedTuple):
    itemsize: int
    exponent_bits: int = 0
    mantissa_bits: int = 0

    @property
    def floating(self) -> bool:
        return self.exponent_bits > 0

    def holds(self, other: "DType") -> bool:
        """Whether every value of the floating-point type `other` is exact in this one."""
        return self.exponent_bits >= other.exponent_bits and self.mantissa_bits >= other.mantissa_bits


DTYPES = {
    "float64": DType(8, 11, 52),
    "float32": DType(4, 8, 23),
    "bfloat16": DType(2, 8, 7),
    "float16": DType(2, 5, 10),
    "float8_e4m3fn": DType(1, 4, 3),
    "float8_e5m2": DType(1, 5, 2),
    "complex64": DType(8),
    "bool": DType(1),
    **{f"{sign}int{8 * itemsize}": DType(itemsize) for sign in ("", "u") for itemsize in (1, 2, 4, 8)},
}

"""A vector of numbers that Numba keeps in registers, whatever the processor's own width.

Numba vectorises loops but will not hold a block of sums in registers across one, which is what a
matrix product needs. Places are flat offsets into a contiguous array, and are not checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

WIDTH = 16


class _Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, WIDTH))


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.gep(data, [arguments[1]], inbounds=True)


def _vector_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    kind = context.get_value_type(_Lanes(signature.args[0].dtype))
    return builder.bitcast(_address(context, builder, signature, arguments), kind.as_pointer())


@intrinsic
def load(_: Any, array: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_vector_address(context, builder, signature, arguments), align=4)

    return _Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, place: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _vector_address(context, builder, signature, arguments)
        builder.store(arguments[2], address, align=4)

    return types.void(array, types.intp, lanes), emit


@intrinsic
def multiply_add(_: Any, array: Any, place: Any, factors: Any, sums: Any) -> Any:
    """The one number at `place` times each of `factors`, plus `sums`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        number = builder.load(_address(context, builder, signature, arguments))
        first = builder.insert_element(arguments[2].type(None), number, cgutils.int32_t(0))
        spread = builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, WIDTH)(None))
        product = builder.fmul(spread, arguments[2], flags=["contract"])
        return builder.fadd(product, arguments[3], flags=["contract"])

    return sums(array, types.intp, factors, sums), emit

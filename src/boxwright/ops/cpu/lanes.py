"""Arithmetic on vector registers, written out for LLVM.

Numba vectorises loops but will not hold a block of sums in registers across one, which is what a
matrix product needs. Places are flat offsets into a contiguous array, and are not checked.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, register_jitable

from boxwright.ops.cpu.scratch import LINE, whole

_FEATURES = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
WIDTH = 16 if "+avx512f" in _FEATURES else 8  # float32 numbers in a register
# Twelve registers of sums hide the latency of a multiply-add, and leave AVX2 four for the factors.
ROWS, STRIP = 6, 2 * WIDTH
_FUSED = ("contract",)


class _Lanes:
    """A register. Arithmetic on it emits instructions."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self.value = builder, value

    def __add__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fadd(self.value, other.value, flags=_FUSED))

    def __sub__(self, other: "_Lanes") -> "_Lanes":
        return _Lanes(self.builder, self.builder.fsub(self.value, other.value, flags=_FUSED))

    def __rmul__(self, other: "_Lanes | float") -> "_Lanes":
        factor = other.value if isinstance(other, _Lanes) else self.value.type([other] * WIDTH)
        return _Lanes(self.builder, self.builder.fmul(factor, self.value, flags=_FUSED))

    __mul__ = __rmul__


class _Memory:
    """An array's values from some place on."""

    def __init__(self, builder: Any, pointer: Any, number: Any) -> None:
        self.builder, self.pointer, self.number = builder, pointer, number
        self.vector = ir.VectorType(number, WIDTH)

    def __add__(self, offset: Any) -> "_Memory":
        offset = cgutils.intp_t(offset) if isinstance(offset, int) else offset
        return _Memory(self.builder, self.builder.gep(self.pointer, [offset]), self.number)

    def one(self) -> Any:
        return self.builder.load(self.pointer)

    def load(self, width: int = WIDTH) -> _Lanes:
        address = self._as(ir.VectorType(self.number, width))
        return _Lanes(self.builder, self.builder.load(address, align=4))

    def store(self, lanes: _Lanes) -> None:
        self.builder.store(lanes.value, self._as(lanes.value.type), align=4)

    def prefetch(self) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        call = cgutils.get_or_insert_function(self.builder.module, kind, "llvm.prefetch.p0")
        self.builder.call(call, [self._as(cgutils.int8_t), *map(cgutils.int32_t, (0, 2, 1))])

    def _as(self, kind: Any) -> Any:
        return self.builder.bitcast(self.pointer, kind.as_pointer())


def _spread(builder: Any, number: Any, width: int = WIDTH) -> _Lanes:
    blank, everywhere = (
        ir.VectorType(kind, width)(None) for kind in (number.type, cgutils.int32_t)
    )
    first = builder.insert_element(blank, number, cgutils.int32_t(0))
    return _Lanes(builder, builder.shuffle_vector(first, first, everywhere))


@intrinsic
def at(_: Any, array: Any, place: Any) -> Any:
    """A pointer to this place. Unlike a view, it needs no counting of references."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.gep(
            context.make_array(array)(context, builder, arguments[0]).data, arguments[1:]
        )

    return (types.CPointer(array.dtype)(array, types.intp), emit) if array.layout == "C" else None


def _emitted(write: Callable[..., None]) -> Any:
    """For a kernel, which calls it with a tuple of `write`'s arguments after the builder. Pointers
    arrive as `_Memory`.
    """

    def typed(_: Any, values: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            given = [
                _Memory(builder, value, context.get_data_type(kind.dtype))
                if isinstance(kind, types.CPointer)
                else value
                for kind, value in zip(
                    values, cgutils.unpack_tuple(builder, arguments[0]), strict=True
                )
            ]
            write(builder, *given)

        return types.void(values), emit

    return intrinsic(typed)


def _keep_rolled(branch: Any) -> None:
    """Unrolled, these loops need more pointers than there are registers."""
    module = branch.module
    option = module.add_metadata(["llvm.loop.unroll.disable"])
    loop = ir.MDValue(module, [option], name=str(len(module.metadata)))
    loop.operands = loop, option  # a loop's description must start with itself
    branch.set_metadata("llvm.loop", loop)


@register_jitable
def strip_for(outputs: int) -> int:
    """The columns that a product takes at a time. AVX-512 has the registers for twice a STRIP."""
    return 2 * STRIP if WIDTH == 16 and whole(outputs, STRIP) % (2 * STRIP) == 0 else STRIP


@_emitted
def multiply(builder: Any, strip: Any, *operands: Any) -> None:
    """`_product` for the columns that `strip_for` gave."""
    if WIDTH < 16:
        return _product(builder, STRIP, *operands)
    with builder.if_else(builder.icmp_signed(">", strip, cgutils.intp_t(STRIP))) as (wide, narrow):
        with wide:
            _product(builder, 2 * STRIP, *operands)
        with narrow:
            _product(builder, STRIP, *operands)


def _product(
    builder: Any, strip: int,
    a: _Memory, a_rows: _Memory, a_step: Any,
    b: _Memory, b_step: Any,
    c: _Memory, c_rows: _Memory,
    rows: Any, depth: Any, adding: Any,
) -> None:  # fmt: skip
    """c[c_rows[i] :] = Σ_k a[a_rows[i] + k a_step] · b[k b_step :], for a `strip` of columns and
    `rows` values of i, rounded up to whole ROWS. `adding` makes it +=.
    """
    columns, number_of = range(0, strip, WIDTH), cgutils.intp_t
    sums = [[cgutils.alloca_once(builder, c.vector) for _ in columns] for _ in range(ROWS)]
    blocks = cgutils.for_range_slice(builder, number_of(0), rows, number_of(ROWS))
    with blocks as (row, block):
        reads = [a + (a_rows + row + i).one() for i in range(ROWS)]
        writes = [c + (c_rows + row + i).one() + j for i in range(ROWS) for j in columns]
        for total in chain(*sums):
            builder.store(c.vector(None), total)
        # Each block of rows fetches one of the lines across the next strip of weights.
        line = builder.mul(builder.urem(block, number_of(strip // LINE)), number_of(LINE))
        coming = b + builder.mul(depth, b_step) + line
        with cgutils.for_range(builder, depth) as k:
            offset = builder.mul(k.index, b_step)
            (coming + offset).prefetch()
            factors = [(b + offset + j).load() for j in columns]
            for read, totals in zip(reads, sums, strict=True):
                number = _spread(builder, (read + builder.mul(k.index, a_step)).one())
                for factor, total in zip(factors, totals, strict=True):
                    builder.store((number * factor + _held(builder, total)).value, total)
            body = builder.block
        _keep_rolled(body.terminator)
        with builder.if_then(adding):
            for write, total in zip(writes, chain(*sums), strict=True):
                builder.store((write.load() + _held(builder, total)).value, total)
        for write, total in zip(writes, chain(*sums), strict=True):
            write.store(_held(builder, total))


def _held(builder: Any, variable: Any) -> _Lanes:
    return _Lanes(builder, builder.load(variable))


def _each_register(builder: Any, count: Any, work: Callable[[Any], None]) -> None:
    """`work(first)` covers `count` numbers, at least WIDTH. The last register may overlap."""
    last = builder.sub(count, cgutils.intp_t(WIDTH))
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), count, cgutils.intp_t(WIDTH)) as (
        k,
        _,
    ):
        work(builder.select(builder.icmp_signed("<", k, last), k, last))


def _any_count(builder: Any, count: Any, work: Callable[..., None]) -> None:
    """As `_each_register`, but fewer numbers go one at a time, by `work(first, 1)`."""
    with builder.if_else(builder.icmp_signed("<", count, cgutils.intp_t(WIDTH))) as (few, many):
        with few, cgutils.for_range(builder, count) as k:
            work(k.index, 1)
        with many:
            _each_register(builder, count, work)


def tile_transform(formula: Callable[..., Sequence[Any]], side: int) -> Any:
    """Applies `formula` down each column of a square of cells, and then along each row.

    The cells' `channels` lie at `x[reads[i]]`, in reading order, and go to `out[writes[i]]`.
    """

    def write(
        builder: Any, x: _Memory, reads: _Memory, out: _Memory, writes: _Memory, channels: Any
    ) -> None:
        def one_register(first: Any) -> None:
            source, target = x + first, out + first
            columns = [
                formula(*((source + (reads + (i * side + j)).one()).load() for i in range(side)))
                for j in range(side)
            ]
            results = (cell for row in zip(*columns, strict=True) for cell in formula(*row))
            for i, cell in enumerate(results):
                (target + (writes + i).one()).store(cell)

        _each_register(builder, channels, one_register)

    return _emitted(write)


@_emitted
def finish(
    builder: Any, sums: _Memory, bias: _Memory, skip: _Memory, out: _Memory, count: Any, relu: Any
) -> None:
    """out = sums + bias + skip for `count` numbers. NaN survives `relu`."""

    def some(k: Any, width: int = WIDTH) -> None:
        kind = ir.VectorType(sums.number, width)
        floor = builder.select(relu, kind(None), kind([float("-inf")] * width))
        total = (sums + k).load(width) + (bias + k).load(width)
        value = (total + (skip + k).load(width)).value
        value = builder.select(builder.fcmp_ordered(">", floor, value), floor, value)
        (out + k).store(_Lanes(builder, value))

    _any_count(builder, count, some)


@_emitted
def copy(builder: Any, x: _Memory, out: _Memory, count: Any) -> None:
    def some(k: Any, width: int = WIDTH) -> None:
        (out + k).store((x + k).load(width))

    _any_count(builder, count, some)


@_emitted
def blend(
    builder: Any, x: _Memory, places: _Memory, shares: _Memory, out: _Memory, count: Any
) -> None:
    """out = Σ shares[i] · x[places[i] :] over four i, for `count` numbers."""
    terms = [((shares + i).one(), x + (places + i).one()) for i in range(4)]

    def some(k: Any, width: int = WIDTH) -> None:
        first, *others = (_spread(builder, s, width) * (row + k).load(width) for s, row in terms)
        (out + k).store(sum(others, first))

    _any_count(builder, count, some)


@_emitted
def prefetch(builder: Any, x: _Memory, count: Any) -> None:
    """Start to bring `count` numbers into the cache."""
    with cgutils.for_range_slice(builder, cgutils.intp_t(0), count, cgutils.intp_t(LINE)) as (k, _):
        (x + k).prefetch()
        body = builder.block
    _keep_rolled(body.terminator)


@_emitted
def sum_columns(
    builder: Any, x: _Memory, values: _Memory, rows: Any, count: Any, scale: _Memory,
    shift: _Memory, floor: Any, offset: _Memory, centre: _Memory, out: _Memory,
) -> None:  # fmt: skip
    """Over `rows` rows of `count` numbers, but for where x × scale + shift <= floor: the sums of
    values - offset, and after them those of that × (x - centre). It fetches the next rows.
    """

    def some(k: Any, width: int = WIDTH) -> None:
        kind, limit = ir.VectorType(x.number, width), _spread(builder, floor, width)
        gain, level, less, middle = ((m + k).load(width) for m in (scale, shift, offset, centre))
        sums = [cgutils.alloca_once_value(builder, kind(None)) for _ in range(2)]
        with cgutils.for_range(builder, rows) as row:
            place = builder.add(builder.mul(row.index, count), k)
            for memory in x, values:
                (memory + place + builder.mul(rows, count)).prefetch()
            given, value = (x + place).load(width), (values + place).load(width) - less
            is_cut = builder.fcmp_ordered("<=", (given * gain + level).value, limit.value)
            value = _Lanes(builder, builder.select(is_cut, kind(None), value.value))
            for total, term in zip(sums, (value, value * (given - middle)), strict=True):
                builder.store((term + _held(builder, total)).value, total)
            body = builder.block
        _keep_rolled(body.terminator)
        (out + k).store(_held(builder, sums[0]))
        (out + count + k).store(_held(builder, sums[1]))

    _any_count(builder, count, some)

"""Vector routines for numba kernels, written as ordinary arithmetic.

LLVM's own vectoriser neither keeps a tile of sums in registers nor uses 512-bit vectors on most chips. A function
passed to `define_vector_routine` runs once, at compile time, on the proxies below, and each operation
emits one vector instruction. Python loops are therefore unrolled; `loop` emits a run-time loop.

A vector is WIDTH float32 values, which fill one register, or LANES float64 values, which LLVM spreads over several.
The float64 kind is also a numba type, so that a kernel with branches of its own can hold one and compute with it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils, codegen
from numba.extending import intrinsic, models, register_model

_features = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES  # type: ignore[attr-defined]
WIDTH = 16 if "+avx512f" in _features else 8
LANES = 16

_INDEX, _LANE = ir.IntType(64), ir.IntType(32)
_SINGLES, _DOUBLES = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(ir.DoubleType(), LANES)
_builder: ContextVar[Any] = ContextVar("builder")


class Index:
    """An integer known only at run time."""

    def __init__(self, value: Any) -> None:
        self.ir: Any = value.ir if isinstance(value, Index) else _INDEX(value) if isinstance(value, int) else value

    def __add__(self, other: Index | int) -> Index:
        return Index(_builder.get().add(self.ir, Index(other).ir))

    def __mul__(self, other: Index | int) -> Index:
        return Index(_builder.get().mul(self.ir, Index(other).ir))

    def __and__(self, mask: int) -> Index:
        return Index(_builder.get().and_(self.ir, Index(mask).ir))

    __radd__, __rmul__ = __add__, __mul__


def _define_operator(instruction: str, reflected: bool = False) -> Callable[[Vector, Vector | float], Vector]:
    def apply_instruction(self: Vector, other: Vector | float) -> Vector:
        left, right = (Vector(other, self), self) if reflected else (self, Vector(other, self))
        # float32 keeps the order in which it is written. With no flags, numba adds the kernel's own.
        flags = ("contract", "nsz") if self.ir.type == _SINGLES else ()
        return Vector(getattr(_builder.get(), instruction)(left.ir, right.ir, flags=flags))

    return apply_instruction


class Vector:
    """A SIMD value. A scalar `value` is broadcast to every lane, in float32 unless `like` is a float64 vector."""

    def __init__(self, value: Any, like: Vector | float | None = None) -> None:
        if isinstance(value, int | float):
            value_type = like.ir.type if isinstance(like, Vector) else _SINGLES
            value = value_type([float(value)] * value_type.count)
        self.ir: Any = value.ir if isinstance(value, Vector) else value

    __add__ = __radd__ = _define_operator("fadd")
    __mul__ = __rmul__ = _define_operator("fmul")
    __sub__, __rsub__ = _define_operator("fsub"), _define_operator("fsub", reflected=True)
    __truediv__, __rtruediv__ = _define_operator("fdiv"), _define_operator("fdiv", reflected=True)

    def __gt__(self, other: Vector | float) -> Any:
        return _builder.get().fcmp_ordered(">", self.ir, Vector(other, self).ir)

    def __lt__(self, other: Vector | float) -> Any:
        return _builder.get().fcmp_ordered("<", self.ir, Vector(other, self).ir)

    def is_number(self) -> Any:
        return _builder.get().fcmp_ordered("ord", self.ir, self.ir)


class Register:
    """A mutable vector that persists between the iterations of a `loop`."""

    def __init__(self, start: Vector | float = 0.0) -> None:
        self._slot = cgutils.alloca_once(_builder.get(), Vector(start).ir.type)
        self.value = Vector(start)

    @property
    def value(self) -> Vector:
        return Vector(_builder.get().load(self._slot))

    @value.setter
    def value(self, new: Vector) -> None:
        _builder.get().store(new.ir, self._slot)


class Floats:
    """A pointer into a contiguous float array. Indexing loads or stores the vector that starts at an offset."""

    def __init__(self, pointer: Any, value_type: Any, shape: list[Index]) -> None:
        self._pointer, self._vector_type, self.shape = pointer, value_type, shape
        self._bytes = 4 if value_type == _SINGLES else 8

    def __add__(self, offset: Index | int) -> Floats:
        return Floats(_builder.get().gep(self._pointer, [Index(offset).ir]), self._vector_type, self.shape)

    def _get_vector_pointer(self, offset: Index | int) -> Any:
        return _builder.get().bitcast((self + offset)._pointer, self._vector_type.as_pointer())

    def __getitem__(self, offset: Index | int) -> Vector:
        return Vector(_builder.get().load(self._get_vector_pointer(offset), align=self._bytes))

    def __setitem__(self, offset: Index | int, value: Vector | float) -> None:
        vector = Vector(value, like=Vector(self._vector_type(ir.Undefined)))
        _builder.get().store(vector.ir, self._get_vector_pointer(offset), align=self._bytes)

    def broadcast(self, offset: Index | int) -> Vector:
        """Return the scalar at `offset` in every lane."""
        return _broadcast_scalar(_builder.get().load((self + offset)._pointer), self._vector_type)

    def gather(self, offsets: list[Index]) -> Vector:
        """Return the vector whose lanes are the scalars at `offsets`."""
        builder, values = _builder.get(), self._vector_type(ir.Undefined)
        for lane, offset in enumerate(offsets):
            values = builder.insert_element(values, builder.load((self + offset)._pointer), _LANE(lane))
        return Vector(values)


class Indices:
    """A contiguous int64 array, read one value at a time."""

    def __init__(self, pointer: Any) -> None:
        self._pointer = pointer

    def __getitem__(self, offset: Index | int) -> Index:
        return Index(_builder.get().load(_builder.get().gep(self._pointer, [Index(offset).ir])))


def _broadcast_scalar(value: Any, value_type: Any) -> Vector:
    builder, undefined = _builder.get(), value_type(ir.Undefined)
    first = builder.insert_element(undefined, value, _LANE(0))
    return Vector(
        builder.shuffle_vector(first, undefined, ir.VectorType(_LANE, value_type.count)([0] * value_type.count))
    )


def broadcast_doubles(value: Index | Vector | float) -> Vector:
    """Return `value` in every lane of a float64 vector."""
    if isinstance(value, Index):
        return _broadcast_scalar(_builder.get().sitofp(value.ir, ir.DoubleType()), _DOUBLES)
    return Vector(value, like=Vector(_DOUBLES(ir.Undefined)))


def emit_loop(stop: Index | int, step: int = 1, start: Index | int = 0) -> Iterator[Index]:
    with cgutils.for_range_slice(_builder.get(), Index(start).ir, Index(stop).ir, _INDEX(step)) as (index, _):
        yield Index(index)


def emit_branches(condition: Any) -> Iterator[bool]:
    """Yield True and then False, so that the body is emitted twice. `condition` selects one at run time."""
    with _builder.get().if_else(condition) as blocks:
        for is_taken, block in zip((True, False), blocks, strict=True):
            with block:
                yield is_taken


def where(condition: Any, then: Vector | float, otherwise: Vector | float) -> Vector:
    return Vector(_builder.get().select(condition, Vector(then, otherwise).ir, Vector(otherwise, then).ir))


def maximum(left: Vector, right: Vector | float) -> Vector:
    return where(left > right, left, right)


def sqrt(value: Vector) -> Vector:
    builder, value_type = _builder.get(), value.ir.type
    name = f"llvm.sqrt.v{value_type.count}{value_type.element.intrinsic_name}"
    root = cgutils.get_or_insert_function(builder.module, ir.FunctionType(value_type, [value_type]), name)
    return Vector(builder.call(root, [value.ir]))


def split_exponent(value: Vector) -> tuple[Vector, Vector]:
    """Return the mantissa, in [sqrt(1/2), sqrt(2)), and the exponent of a positive float32 `value`."""
    builder, integers = _builder.get(), ir.VectorType(_LANE, WIDTH)
    bits, mantissa_bits = builder.bitcast(value.ir, integers), integers([23] * WIDTH)
    root_half = integers([0x3F3504F3] * WIDTH)
    exponent = builder.ashr(builder.sub(bits, root_half), mantissa_bits)
    mantissa = builder.sub(bits, builder.shl(exponent, mantissa_bits))
    return Vector(builder.bitcast(mantissa, _SINGLES)), Vector(builder.sitofp(exponent, _SINGLES))


class _Doubles(types.Type):
    pass


DOUBLES = _Doubles("Doubles")


@register_model(_Doubles)
class _DoublesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _DOUBLES)


def _emit_routine(function: Callable[..., Any], context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Call `function` on proxies for the kernel's `arguments`, and return its result as an LLVM value."""

    def wrap_argument(value_type: Any, value: Any) -> Any:
        if value_type == DOUBLES:
            return Vector(value)
        if isinstance(value_type, types.Float):
            return _broadcast_scalar(context.cast(builder, value, value_type, types.float64), _DOUBLES)
        if isinstance(value_type, types.Boolean):
            return value
        if isinstance(value_type, types.UniTuple | types.Tuple):
            return list(map(wrap_argument, value_type.types, cgutils.unpack_tuple(builder, value), strict=True))
        if not isinstance(value_type, types.Array):
            return Index(context.cast(builder, value, value_type, types.int64))
        if value_type.layout != "C" or value_type.dtype not in (types.float32, types.float64, types.int64):
            raise TypeError(
                f"{function.__name__} takes contiguous arrays of float32, float64 or int64, not {value_type}"
            )
        array = context.make_array(value_type)(context, builder, value)
        if value_type.dtype == types.int64:
            return Indices(array.data)
        shape = list(map(Index, cgutils.unpack_tuple(builder, array.shape)))
        return Floats(array.data, _SINGLES if value_type.dtype == types.float32 else _DOUBLES, shape)

    def unwrap_result(value_type: Any, value: Any) -> Any:
        if isinstance(value_type, types.UniTuple | types.Tuple):
            return context.make_tuple(
                builder, value_type, list(map(unwrap_result, value_type.types, value, strict=True))
            )
        return context.get_dummy_value() if value is None else value.ir

    token = _builder.set(builder)
    try:
        return unwrap_result(
            signature.return_type, function(*map(wrap_argument, signature.args, arguments, strict=True))
        )
    finally:
        _builder.reset(token)


def define_vector_routine(function: Callable[..., Any], result_type: Callable[..., Any] = lambda *_: types.void) -> Any:
    """Make `function` callable from kernels. `result_type` gives its numba type, from those of the arguments."""

    def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
        return result_type(*argument_types)(*argument_types), lambda *call: _emit_routine(function, *call)

    # numba reads an intrinsic's arity from its signature.
    names = ["typing_context", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    infer_signature.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    infer_signature.__name__ = function.__name__
    return intrinsic(infer_signature)


def _define_float64_routine(function: Callable[..., Vector]) -> Any:
    return define_vector_routine(function, lambda *_: DOUBLES)


# What a kernel can do with float64 vectors. Offsets are flat, whatever the array's shape.
# These are functions because numba's operators are global: an overload of + is tried in every library's kernels.
add = _define_float64_routine(lambda left, right: left + right)
subtract = _define_float64_routine(lambda left, right: left - right)
multiply = _define_float64_routine(lambda left, right: left * right)
divide = _define_float64_routine(lambda left, right: left / right)
load = _define_float64_routine(Floats.__getitem__)
store = define_vector_routine(Floats.__setitem__)
broadcast_float64 = _define_float64_routine(broadcast_doubles)
sqrt_float64 = _define_float64_routine(sqrt)
where_less = _define_float64_routine(lambda left, right, then, otherwise: where(left < right, then, otherwise))

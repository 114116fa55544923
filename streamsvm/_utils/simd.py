"""Explicit SIMD vectors for compiled code. LLVM vectorises only innermost loops, and keeps no sums in registers.

A vector has a fixed lane count on every processor, and LLVM divides it among the registers that exist. Arithmetic
operators, `min` and `max` take vectors and scalars, and a scalar is broadcast. These functions run only when compiled.
"""

import operator
from collections.abc import Callable
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, overload, register_model

from streamsvm._utils.compiled import define_intrinsic

VECTOR_LANES = 32
BYTE_LANES = 256

type Vector = Any


class _VectorType(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype, self.lane_count = dtype, lane_count
        super().__init__(f"vector_{dtype}_{lane_count}")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _VectorType) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lane_count))


def _broadcast_value(context: Any, builder: Any, value: Any, source: Any, vector: _VectorType) -> Any:
    if isinstance(source, _VectorType):
        return value
    empty = ir.Constant(context.get_value_type(vector), None)
    first = builder.insert_element(empty, context.cast(builder, value, source, vector.dtype), ir.IntType(32)(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(ir.IntType(32), vector.lane_count), None))


def _define_operation(
    function: Callable, arity: int, generate: Callable, result: Callable = lambda vector: vector
) -> None:
    """`generate` takes the builder, whether the lanes are floats, and the operands as vectors."""

    def find_vector(arguments: Any) -> Any:
        return next((argument for argument in arguments if isinstance(argument, _VectorType)), None)

    @infer_global(function)
    class Template(AbstractTemplate):
        def generic(self, arguments: Any, _keywords: Any) -> Any:
            vector = find_vector(arguments)
            return result(vector)(*arguments) if vector and len(arguments) == arity else None

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = find_vector(signature.args)
        operands = (
            _broadcast_value(context, builder, *pair, vector) for pair in zip(values, signature.args, strict=True)
        )
        return generate(builder, vector.dtype in types.real_domain, *operands)

    for arguments in product((_VectorType, types.Number), repeat=arity):
        if _VectorType in arguments:
            lower_builtin(function, *arguments)(lower_call)


def _define_instruction(function: Callable, float_name: str, integer_name: str) -> None:
    _define_operation(
        function, 2, lambda builder, is_float, a, b: getattr(builder, float_name if is_float else integer_name)(a, b)
    )


def _define_extremum(function: Callable, comparison: str) -> None:
    def generate(builder: Any, is_float: bool, a: Any, b: Any) -> Any:
        return builder.select((builder.fcmp_ordered if is_float else builder.icmp_signed)(comparison, a, b), a, b)

    _define_operation(function, 2, generate)


def _call_intrinsic(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    vector = operands[-1].type
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), operands)


def _define_llvm_call(function: Callable, name: str, arity: int) -> None:
    _define_operation(
        function, arity, lambda builder, _, *values: _call_intrinsic(builder, name, values[0].type, *values)
    )


def dispatch_by_precision(single: Callable, double: Callable) -> Callable[[Vector], Vector]:
    """Return a function of one vector, which is `single` for float32 lanes and `double` for float64 lanes."""

    def compute_values(vector: Vector) -> Vector: ...

    options: Any = {"forceinline": True, "_nrt": False}
    overload(compute_values, jit_options=options, strict=False)(
        lambda vector: single if vector.dtype == types.float32 else double
    )
    return compute_values


def _define_conversion(function: Callable, instruction: str, dtype: Any, element: Any) -> None:
    _define_operation(
        function,
        1,
        lambda builder, _, value: getattr(builder, instruction)(value, ir.VectorType(element, value.type.count)),
        lambda vector: _VectorType(dtype, vector.lane_count),
    )


def multiply_add(a: Vector, b: Vector, c: Vector) -> Vector:
    """a * b + c, with one rounding where the processor has that instruction."""


def compute_sqrt(vector: Vector) -> Vector: ...


def view_as_integers(vector: Vector) -> Vector: ...


def view_as_floats(vector: Vector) -> Vector: ...


def convert_to_float64(vector: Vector) -> Vector: ...


def reduce_max(vector: Vector) -> Any: ...


def reduce_sum(floats: Vector) -> Any:
    """Add the lanes pairwise, in the same order on every processor."""


def _generate_sum(builder: Any, _is_float: bool, value: Any) -> Any:
    while (half := value.type.count // 2) > 0:
        masks = (ir.VectorType(ir.IntType(32), half)(list(range(start, start + half))) for start in (0, half))
        value = builder.fadd(*(builder.shuffle_vector(value, value, mask) for mask in masks))
    return builder.extract_element(value, ir.IntType(32)(0))


_define_instruction(operator.add, "fadd", "add")
_define_instruction(operator.sub, "fsub", "sub")
_define_instruction(operator.mul, "fmul", "mul")
_define_instruction(operator.truediv, "fdiv", "sdiv")
_define_instruction(operator.and_, "", "and_")
_define_instruction(operator.or_, "", "or_")
_define_instruction(operator.lshift, "", "shl")
_define_instruction(operator.rshift, "", "ashr")
_define_extremum(min, "<")
_define_extremum(max, ">")
_define_llvm_call(abs, "fabs", 1)
_define_llvm_call(compute_sqrt, "sqrt", 1)
_define_llvm_call(multiply_add, "fmuladd", 3)
_define_conversion(view_as_integers, "bitcast", types.int32, ir.IntType(32))
_define_conversion(view_as_floats, "bitcast", types.float32, ir.FloatType())
_define_conversion(convert_to_float64, "fpext", types.float64, ir.DoubleType())
_define_operation(reduce_sum, 1, _generate_sum, lambda vector: vector.dtype)
_define_operation(
    reduce_max,
    1,
    lambda builder, is_float, value: _call_intrinsic(
        builder, "vector.reduce.fmax" if is_float else "vector.reduce.smax", value.type.element, value
    ),
    lambda vector: vector.dtype,
)


def _get_pointer(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.bitcast(builder.gep(data, [values[1]]), context.get_value_type(pointee).as_pointer())


def _type_load(array: Any, lane_count: int, *more_arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _get_pointer(context, builder, signature, values, vector)
        return builder.load(pointer, align=1, typ=context.get_value_type(vector))

    vector = _VectorType(array.dtype, lane_count)
    return (vector(array, types.intp, *more_arguments), generate) if array.layout == "C" else None


@define_intrinsic
def load_vector(_context: Any, array: Any, _index: Any) -> Any:
    """Load `VECTOR_LANES` values. The array is C-contiguous, the index is flat, and no bound is checked."""
    return _type_load(array, VECTOR_LANES)


@define_intrinsic
def load_bytes(_context: Any, array: Any, _index: Any) -> Any:
    """Like `load_vector`, for `BYTE_LANES` unsigned bytes."""
    return _type_load(array, BYTE_LANES)


@define_intrinsic
def replace_where_above(_context: Any, labels: Any, _old: Any, _new: Any, _values: Any, _limit: Any) -> Any:
    """Return `labels`, with `new` in the lanes that hold `old` and whose unsigned value is above `limit`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        present, old, new, values, limit = (
            _broadcast_value(context, builder, *pair, labels) for pair in zip(arguments, signature.args, strict=True)
        )
        mask = builder.and_(builder.icmp_unsigned(">", values, limit), builder.icmp_unsigned("==", present, old))
        return builder.select(mask, new, present)

    return labels(labels, types.uint8, types.uint8, labels, types.uint8), generate


@define_intrinsic
def load_values(_context: Any, array: Any, _index: Any, lanes: Any) -> Any:
    """Like `load_vector`, with a lane for each entry of the tuple `lanes`."""
    return _type_load(array, len(lanes), lanes)


@define_intrinsic
def convert_to_tuple(_context: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes = [builder.extract_element(values[0], ir.IntType(32)(lane)) for lane in range(vector.lane_count)]
        return context.make_tuple(builder, signature.return_type, lanes)

    return types.UniTuple(vector.dtype, vector.lane_count)(vector), generate


@define_intrinsic
def store_vector(_context: Any, array: Any, _index: Any, vector: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_pointer(context, builder, signature, values, vector), align=1)

    is_valid = array.layout == "C" and array.dtype == vector.dtype
    return (types.void(array, types.intp, vector), generate) if is_valid else None


@define_intrinsic
def broadcast_scalar(_context: Any, scalar: Any) -> Any:
    vector = _VectorType(scalar, VECTOR_LANES)
    return vector(scalar), lambda context, builder, _, values: _broadcast_value(
        context, builder, values[0], scalar, vector
    )


@define_intrinsic
def make_lane_indices(_context: Any) -> Any:
    vector = _VectorType(types.int32, VECTOR_LANES)
    return vector(), lambda context, *_: context.get_value_type(vector)(list(range(VECTOR_LANES)))


def _copy_transposed(
    context: Any, builder: Any, pointers: list, matrix: Any, matrix_type: Any, row: Any, column: Any
) -> None:
    """Load 8 values at each of 8 pointers, and store them as the columns of the block at (row, column)."""
    vector, lanes = ir.VectorType(context.get_value_type(matrix_type.dtype), 8), ir.VectorType(ir.IntType(32), 8)
    vectors = [builder.load(builder.bitcast(pointer, vector.as_pointer()), align=1, typ=vector) for pointer in pointers]
    for bit in (1, 2, 4):  # exchange this bit between the vector's index and the lane's
        masks = [lanes([lane & ~bit | k & bit | 8 * bool(lane & bit) for lane in range(8)]) for k in range(8)]
        vectors = [builder.shuffle_vector(vectors[k & ~bit], vectors[k | bit], masks[k]) for k in range(8)]
    for value, pointer in zip(
        vectors, _get_row_pointers(context, builder, matrix, matrix_type, row, column), strict=True
    ):
        builder.store(value, builder.bitcast(pointer, vector.as_pointer()), align=1)


def _get_row_pointers(context: Any, builder: Any, matrix: Any, matrix_type: Any, row: Any, column: Any) -> list:
    array = context.make_array(matrix_type)(context, builder, matrix)
    rows = (builder.add(row, row.type(k)) for k in range(8))
    return [cgutils.get_item_pointer(context, builder, matrix_type, array, [index, column]) for index in rows]


@define_intrinsic
def mirror_block(_context: Any, matrix: Any, _row: Any, _column: Any) -> Any:
    """Copy the 8 × 8 block at (row, column) of a C-contiguous matrix to its mirror image, transposed."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        array, row, column = values
        pointers = _get_row_pointers(context, builder, array, matrix, row, column)
        _copy_transposed(context, builder, pointers, array, matrix, column, row)

    return (types.void(matrix, types.intp, types.intp), generate) if matrix.layout == "C" else None


@define_intrinsic
def interleave_block(_context: Any, columns: Any, matrix: Any, _row: Any, _column: Any) -> Any:
    """Copy 8 rows of a tuple of 8 contiguous vectors to the block at (row, column) of a C-contiguous matrix."""

    def generate(context: Any, builder: Any, _signature: Any, values: Any) -> None:
        vectors, array, row, column = values
        structures = (
            context.make_array(columns.dtype)(context, builder, one) for one in cgutils.unpack_tuple(builder, vectors)
        )
        _copy_transposed(
            context, builder, [builder.gep(one.data, [row]) for one in structures], array, matrix, row, column
        )

    is_valid = (
        len(columns) == 8 and columns.dtype.dtype == matrix.dtype and columns.dtype.layout == matrix.layout == "C"
    )
    return (types.void(columns, matrix, types.intp, types.intp), generate) if is_valid else None


@define_intrinsic
def prefetch_line(_context: Any, array: Any, _index: Any) -> Any:
    """Start loading the cache line at a flat index, which may be out of bounds."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        pointer = _get_pointer(context, builder, signature, values, types.uint8)
        arguments = [pointer, *map(ir.IntType(32), (0, 3, 1))]  # to read, into every level, as data
        function_type = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), arguments)

    return types.void(array, types.intp), generate

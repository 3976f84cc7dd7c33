"""How Numba sees records and their arrays; see `psfit.kernels.records`."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, get_args, get_origin

from llvmlite import ir
from numba.core import cgutils
from numba.core import types as numba_types
from numba.core.typing import signature, templates
from numba.extending import (
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
)

from psfit.kernels import records

types: Any = numba_types  # its stubs lack most of its names
_WORD, _DOUBLE = ir.IntType(64), ir.DoubleType()
_VECTOR, _INTEGERS = types.CPointer(types.float64), types.CPointer(types.int64)
_POINTER = types.UniTuple(types.int64, 2)


class _RecordType(types.Type):
    def __init__(self, kind: type[records.Record]) -> None:
        self.kind = kind
        super().__init__(kind.__name__)


class _MatrixType(types.Type):
    pass


_MATRIX = _MatrixType("matrix")
_FIELDS = {
    None: types.none,
    bool: types.boolean,
    int: types.int64,
    float: types.float64,
    records.Vector: _VECTOR,
    records.Integers: _INTEGERS,
    records.Matrix: _MATRIX,
    records.Pointer: _POINTER,
}


@register_model(_RecordType)
class _RecordModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@register_model(_MatrixType)
class _MatrixModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([_DOUBLE.as_pointer(), _WORD]))


def numba_type(annotation: Any) -> Any:
    """For a field, a parameter or a result."""
    if get_origin(annotation) is tuple:
        return types.Tuple(list(map(numba_type, get_args(annotation))))
    return _FIELDS.get(annotation) or _RecordType(annotation)


def _type_of(record: Any, name: str) -> Any:
    return numba_type(record.kind.layout[name][0])


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):
    key = _RecordType

    def generic_resolve(self, record: Any, name: str) -> Any:
        return _type_of(record, name)


def _field(context: Any, builder: Any, kind: Any, record: Any, name: str) -> Any:
    word = builder.gep(record, [_WORD(kind.kind.layout[name][1])])
    return builder.bitcast(word, context.get_value_type(_type_of(kind, name)).as_pointer())


@lower_getattr_generic(_RecordType)
def _get(context: Any, builder: Any, kind: Any, record: Any, name: str) -> Any:
    return builder.load(_field(context, builder, kind, record, name))


@lower_setattr_generic(_RecordType)
def _set(context: Any, builder: Any, sig: Any, arguments: Any, name: str) -> None:
    value = context.cast(builder, arguments[1], sig.args[1], _type_of(sig.args[0], name))
    builder.store(value, _field(context, builder, sig.args[0], arguments[0], name))


@templates.infer_global(operator.getitem)
class _GetItem(templates.AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        if arguments[0] != _MATRIX:
            return None
        if isinstance(arguments[1], types.Integer):
            return signature(_VECTOR, _MATRIX, types.int64)
        return signature(types.float64, _MATRIX, _POINTER)


@templates.infer_global(operator.setitem)
class _SetItem(templates.AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        if arguments[0] != _MATRIX:
            return None
        return signature(types.none, _MATRIX, _POINTER, types.float64)


@lower_builtin(operator.getitem, _MatrixType, types.Integer)
def _row(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    data, stride = cgutils.unpack_tuple(builder, arguments[0], 2)
    return builder.gep(data, [builder.mul(arguments[1], stride)])


def _entry(builder: Any, matrix: Any, index: Any) -> Any:
    row, column = cgutils.unpack_tuple(builder, index, 2)
    return builder.gep(_row(None, builder, None, (matrix, row)), [column])


@lower_builtin(operator.getitem, _MatrixType, types.UniTuple)
def _get_entry(context: Any, builder: Any, sig: Any, arguments: Any) -> Any:
    return builder.load(_entry(builder, *arguments))


@lower_builtin(operator.setitem, _MatrixType, types.UniTuple, types.Float)
def _set_entry(context: Any, builder: Any, sig: Any, arguments: Any) -> None:
    builder.store(arguments[2], _entry(builder, *arguments[:2]))


def builtin(function: Any, *signatures: Any) -> Callable[[Any], Any]:
    """Compile calls of `function` to the instructions that the decorated function emits."""

    def register(emit: Any) -> Any:
        typing = {"key": function, "cases": list(signatures)}
        templates.infer_global(function)(type("Typing", (templates.ConcreteTemplate,), typing))
        for own in signatures:
            lower_builtin(function, *own.args)(
                lambda _, builder, __, values: emit(builder, *values)
            )
        return emit

    return register


@builtin(records.call, types.int64(_POINTER))
def _call(builder: Any, pointer: Any) -> Any:
    address, argument = cgutils.unpack_tuple(builder, pointer, 2)
    kind = ir.FunctionType(_WORD, [_WORD]).as_pointer()
    return builder.call(builder.inttoptr(address, kind), [argument])


@builtin(records.tail, _VECTOR(_VECTOR, types.int64))
def _tail(builder: Any, vector: Any, start: Any) -> Any:
    return builder.gep(vector, [start])


@builtin(records.flat, _VECTOR(_MATRIX))
def _flat(builder: Any, matrix: Any) -> Any:
    return builder.extract_value(matrix, 0)


def _choose(test: str, flags: tuple[str, ...], builder: Any, one: Any, other: Any) -> Any:
    if one.type == _WORD:
        return builder.select(builder.icmp_signed(test, one, other), one, other)
    return builder.select(
        builder.fcmp_ordered(test, one, other, flags=flags), one, other, flags=flags
    )


_PAIRS = [kind(kind, kind) for kind in (types.int64, types.float64)]
builtin(records.larger, *_PAIRS)(partial(_choose, ">", ()))
builtin(records.smaller, *_PAIRS)(partial(_choose, "<", ()))
builtin(records.running_max, _PAIRS[1])(partial(_choose, ">", ("nnan", "nsz")))

"""The Numba type of a span: a pointer to contiguous elements, and their number.

Numba's array type has seven fields, and generates code for strides and negative indices at every access. A span has
neither, so it compiles several times faster. It supports `len`, iteration, and non-negative indices and slices without
a step. Integer elements of every width are read as int64. `NUMBA_BOUNDSCHECK=1` checks the indices.
"""

import operator
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.imputils import RefType, iternext_impl
from numba.extending import lower_builtin, models, register_model, type_callable


class SpanType(types.IterableType):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.value_type = types.int64 if isinstance(dtype, types.Integer) else dtype
        super().__init__(f"span({dtype})")

    @property
    def iterator_type(self) -> _SpanIteratorType:
        return _SpanIteratorType(self)


class _SpanIteratorType(types.SimpleIteratorType):
    def __init__(self, span_type: SpanType) -> None:
        self.span_type = span_type
        super().__init__(f"iter({span_type})", span_type.value_type)


@register_model(SpanType)
class _SpanModel(models.StructModel):
    def __init__(self, manager: Any, span_type: SpanType) -> None:
        super().__init__(manager, span_type, [("data", types.CPointer(span_type.dtype)), ("length", types.int64)])


@register_model(_SpanIteratorType)
class _SpanIteratorModel(models.StructModel):
    def __init__(self, manager: Any, iterator_type: _SpanIteratorType) -> None:
        members = [("span", iterator_type.span_type), ("index", types.EphemeralPointer(types.int64))]
        super().__init__(manager, iterator_type, members)


@type_callable(len)
def _type_length(_: Any) -> Any:
    return lambda span: types.int64 if isinstance(span, SpanType) else None


@type_callable(operator.getitem)
def _type_getitem(_: Any) -> Any:
    def infer_signature(span: Any, index: Any) -> Any:
        if isinstance(span, SpanType) and isinstance(index, types.Integer):
            return span.value_type(span, types.int64)
        return span(span, index) if isinstance(span, SpanType) and index == types.slice2_type else None

    return infer_signature


@type_callable(operator.setitem)
def _type_setitem(_: Any) -> Any:
    return lambda span, index, value: types.void(span, types.int64, span.dtype) if isinstance(span, SpanType) else None


def _get_element_pointer(context: Any, builder: Any, span: Any, index: Any) -> Any:
    if context.enable_boundscheck:
        cgutils.do_boundscheck(context, builder, index, builder.extract_value(span, 1))
    return builder.gep(builder.extract_value(span, 0), [index], inbounds=True)


def _load_element(context: Any, builder: Any, span_type: SpanType, span: Any, index: Any) -> Any:
    element = context.unpack_value(builder, span_type.dtype, _get_element_pointer(context, builder, span, index))
    return context.cast(builder, element, span_type.dtype, span_type.value_type)


@lower_builtin(len, SpanType)
def _generate_length(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.extract_value(arguments[0], 1)


@lower_builtin(operator.getitem, SpanType, types.Integer)
def _generate_getitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return _load_element(context, builder, signature.args[0], *arguments)


@lower_builtin(operator.getitem, SpanType, types.SliceType)
def _generate_slice(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span, bounds = arguments[0], context.make_helper(builder, signature.args[1], arguments[1])
    start, stop, length = bounds.start, bounds.stop, builder.extract_value(span, 1)
    stop = builder.select(builder.icmp_signed("<", stop, length), stop, length)
    data = builder.gep(builder.extract_value(span, 0), [start])
    return cgutils.make_anonymous_struct(builder, [data, builder.sub(stop, start)])


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Any)
def _generate_setitem(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    span, index, value = arguments
    context.pack_value(builder, signature.args[0].dtype, value, _get_element_pointer(context, builder, span, index))
    return context.get_dummy_value()


@lower_builtin("getiter", SpanType)
def _generate_iterator(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    index_pointer = cgutils.alloca_once_value(builder, context.get_constant(types.int64, 0))
    return cgutils.make_anonymous_struct(builder, [arguments[0], index_pointer])


@lower_builtin("iternext", _SpanIteratorType)
@iternext_impl(RefType.UNTRACKED)
def _generate_next(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    span, index_pointer = builder.extract_value(arguments[0], 0), builder.extract_value(arguments[0], 1)
    index = builder.load(index_pointer)
    is_valid = builder.icmp_signed("<", index, builder.extract_value(span, 1))
    result.set_valid(is_valid)
    with builder.if_then(is_valid):
        result.yield_(_load_element(context, builder, signature.args[0].span_type, span, index))
        builder.store(cgutils.increment_index(builder, index), index_pointer)

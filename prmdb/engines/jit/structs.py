"""Named tuples of arrays that compiled code receives by reference.

Numba passes a tuple by value, as seven scalars for each of its arrays, and compile time grows with their number. A
`Struct` is one pointer. Compiled code reads its fields by name, and gets each array as a span.
"""

import operator
import zlib
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import NativeValue, infer_getattr, lower_getattr_generic, models, register_model, unbox

from prmdb.engines.jit.spans import SpanType

_WORD = ir.IntType(64)


class _StructType(types.Type):
    """A pointer to `word_count` 64-bit words. `fields` maps each name to the index of its first word, and its type."""

    def __init__(self, name: str, field_types: dict[str, Any]) -> None:
        self.fields, self.word_count = {}, 0
        for field, field_type in field_types.items():
            self.fields[field] = self.word_count, field_type
            is_nested = isinstance(field_type, _StructType)
            self.word_count += field_type.word_count if is_nested else 2 if isinstance(field_type, SpanType) else 1
        # The name identifies the type in Numba's cache, and is part of every symbol, so it must be unique and short.
        super().__init__(f"{name}_{zlib.crc32(str(field_types).encode()):x}")


class Struct:
    """The addresses and lengths of the arrays in `fields`, a named tuple of arrays, integers and such tuples.

    An array of several dimensions is flattened. One that is not C-contiguous is copied if `is_read_only`, and otherwise
    raises `ValueError`.
    """

    def __init__(self, fields: tuple[Any, ...], is_read_only: bool = False) -> None:
        self._arrays: list[np.ndarray] = []  # Keeps the addresses valid.
        words: list[int] = []
        self._numba_type_ = self._append_words(fields, words, is_read_only)
        self._words = np.array(words, np.int64)
        self.address = self._words.ctypes.data

    def _append_words(self, fields: Any, words: list[int], is_read_only: bool) -> _StructType:
        """Append the words of the named tuple `fields` to `words`, and return its type."""
        field_types: list[Any] = []
        for value in fields:
            if isinstance(value, np.ndarray):
                self._arrays.append(array := np.asarray(value, order="C", copy=None if is_read_only else False))
                words += array.ctypes.data, array.size
                field_types.append(array.dtype)
            elif isinstance(value, tuple):
                field_types.append(self._append_words(value, words, is_read_only))
            else:
                words.append(operator.index(value))
                field_types.append(types.int64)
        return _create_struct_type(fields.__class__, *field_types)


@cache
def _create_struct_type(tuple_class: Any, *field_types: Any) -> _StructType:
    numba_types = (SpanType(from_dtype(dtype)) if isinstance(dtype, np.dtype) else dtype for dtype in field_types)
    return _StructType(tuple_class.__name__, dict(zip(tuple_class._fields, numba_types, strict=True)))


@register_model(_StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, struct_type: _StructType) -> None:
        super().__init__(manager, struct_type, _WORD.as_pointer())


@unbox(_StructType)
def _unbox_struct(struct_type: _StructType, struct: Any, context: Any) -> Any:
    address = context.pyapi.object_getattr_string(struct, "address")
    pointer = context.pyapi.long_as_voidptr(address)
    context.pyapi.decref(address)
    return NativeValue(context.builder.bitcast(pointer, _WORD.as_pointer()), cgutils.is_null(context.builder, pointer))


@infer_getattr
class _StructAttributes(AttributeTemplate):
    key = _StructType

    def generic_resolve(self, struct_type: _StructType, name: str) -> Any:
        return struct_type.fields[name][1] if name in struct_type.fields else None


@lower_getattr_generic(_StructType)
def _generate_field(context: Any, builder: Any, struct_type: _StructType, pointer: Any, name: str) -> Any:
    def load_word(index: int, word_type: Any) -> Any:
        word = builder.load(builder.bitcast(builder.gep(pointer, [_WORD(index)]), word_type.as_pointer()))
        # Otherwise LLVM would load the word again after every store to an array.
        word.set_metadata("invariant.load", builder.module.add_metadata([]))
        return word

    index, field_type = struct_type.fields[name]
    if isinstance(field_type, _StructType):
        return builder.gep(pointer, [_WORD(index)])
    if isinstance(field_type, SpanType):
        data = load_word(index, context.get_data_type(field_type.dtype).as_pointer())
        return cgutils.make_anonymous_struct(builder, [data, load_word(index + 1, _WORD)])
    return load_word(index, _WORD)

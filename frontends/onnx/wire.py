"""Changing the tensors of a serialized model. Protobuf's own parser would copy all their data."""

from __future__ import annotations

import io
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

import onnx

from rnnl.frontends.onnx.pinned import Pinned, Span

Piece = bytes | Span
Body = Callable[[Span], list[Piece]]  # gives a serialized TensorProto in place of the one that it gets

RAW_DATA = onnx.TensorProto.RAW_DATA_FIELD_NUMBER
_DATA = ("float_data", "int32_data", "int64_data", "raw_data", "double_data", "uint64_data")
_DATA_NUMBERS = {onnx.TensorProto.DESCRIPTOR.fields_by_name[name].number for name in _DATA}
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # protobuf's wire types
_LARGE_BYTES = 1024  # less data stays in place, as shapes may be computed from it
_MOST_FIELDS = 64  # a tensor or an attribute with more lists its numbers one by one, which would be slow to walk


class _Field(NamedTuple):
    number: int
    start: int
    body: Span | None  # of a message, a string or packed numbers
    end: int


def without_large_data(file: Pinned, lift: Callable[[onnx.TensorProto, int, Span], bool]) -> bytes:
    """The model without the data of its large tensors. ``ValueError`` if it is not protobuf.

    ``lift`` gets each such tensor, which it may change, the number of its data's field, and the data.
    The tensor stays as it was unless that returns True.
    """

    def is_large(body: Span, kind: Any) -> bool:
        if body.size < _LARGE_BYTES or kind.name not in ("TensorProto", "AttributeProto"):
            return body.size >= _LARGE_BYTES
        return not list(itertools.islice(_fields(stream, body), _MOST_FIELDS, _MOST_FIELDS + 1))

    def lifted(body: Span) -> list[Piece]:
        found = [field for field in _fields(stream, body) if field.number in _DATA_NUMBERS]
        if len(found) != 1 or not (data := found[0].body) or data.size < _LARGE_BYTES:
            return [body]
        rest = _between(body, body.offset, found[0].start), _between(body, found[0].end, body.offset + body.size)
        tensor = onnx.TensorProto.FromString(joined(rest))
        return [tensor.SerializeToString()] if lift(tensor, found[0].number, data) else [body]

    with file.stream() as stream:
        return joined(_rewritten(stream, Span(file, 0, file.size), onnx.ModelProto.DESCRIPTOR, is_large, lifted))


def with_tensors(model: bytes, mark: bytes, change: Callable[[onnx.TensorProto], list[Piece]]) -> list[Piece]:
    """The model with what ``change`` gives in place of each tensor that holds the bytes ``mark``."""
    return _rewritten(
        io.BytesIO(model),
        Span(Pinned(model), 0, len(model)),
        onnx.ModelProto.DESCRIPTOR,
        lambda body, _: model.find(mark, body.offset, body.offset + body.size) >= 0,
        lambda body: change(onnx.TensorProto.FromString(joined([body]))),
    )


def field(number: int, body: Sequence[Piece]) -> list[Piece]:
    return [_encoded(number << 3 | _DELIMITED) + _encoded(size_of(body)), *body]


def size_of(pieces: Iterable[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in pieces)


def chunks(pieces: Iterable[Piece]) -> Iterator[bytes]:
    for piece in pieces:
        yield from [piece] if isinstance(piece, bytes) else piece.chunks()


def joined(pieces: Iterable[Piece]) -> bytes:
    buffer = io.BytesIO()  # unlike join, it needs the memory only once
    buffer.writelines(chunks(pieces))
    return buffer.getvalue()


def _rewritten(
    stream: BinaryIO, message: Span, kind: Any, enters: Callable[[Span, Any], bool], change: Body
) -> list[Piece]:
    if kind.name == "TensorProto":
        return change(message)
    pieces: list[Piece] = []
    done = message.offset
    inner_kinds = {entry.number: entry.message_type for entry in kind.fields}
    for number, start, body, end in _fields(stream, message):
        if body and (inner := inner_kinds.get(number)) and enters(body, inner):
            pieces += [_between(message, done, start), *field(number, _rewritten(stream, body, inner, enters, change))]
            done = end
    return [*pieces, _between(message, done, message.offset + message.size)]


def _between(span: Span, start: int, end: int) -> Span:
    return Span(span.file, start, end - start)


def _fields(stream: BinaryIO, message: Span) -> Iterator[_Field]:
    start, limit = message.offset, message.offset + message.size
    while start < limit:
        stream.seek(start)
        number, wire_type = divmod(_decoded(stream), 8)
        if not number or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError("a field has an unknown type")
        value = _FIXED_BYTES.get(wire_type) or _decoded(stream)
        position = stream.tell()
        end = position if wire_type == _VARINT else position + value
        if end > limit:
            raise ValueError("a field is cut short")
        yield _Field(number, start, _between(message, position, end) if wire_type == _DELIMITED else None, end)
        start = end


def _decoded(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        (byte,) = stream.read(1)  # a ValueError at the file's end
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)

"""Caffe2's file formats: the protobuf messages that this example reads, and the minidb file.

A minidb is a sequence of records. Each has a header with two lengths, then a key, then a value.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from flags import UsageError

# Only the fields that this example uses, by number. Protobuf skips the others.
MESSAGES = {
    "Datum": {
        1: "int32 channels",
        2: "int32 height",
        3: "int32 width",
        4: "bytes data",
        5: "int32 label",
        7: "bool encoded",
    },
    "Segment": {1: "int64 begin", 2: "int64 end"},
    "Tensor": {
        1: "repeated int64 dims",
        2: "int32 data_type",
        3: "repeated float float_data",
        4: "repeated int32 int32_data",
        9: "repeated double double_data",
        10: "repeated int64 int64_data",
        11: "Segment segment",
    },
    "Blob": {1: "string name", 2: "string type", 3: "Tensor tensor"},
}
HEADER = struct.Struct("<ii")  # of a minidb record: the lengths of its key and its value


def _message_classes() -> dict[str, Any]:
    """Build the classes at run time, so that there is no generated code to go stale."""
    field: Any = descriptor_pb2.FieldDescriptorProto
    schema = descriptor_pb2.FileDescriptorProto(name="caffe2_port.proto", syntax="proto2")
    for name, fields in MESSAGES.items():
        message = schema.message_type.add(name=name)
        for number, declaration in fields.items():
            *repeated, kind, field_name = declaration.split()
            added = message.field.add(name=field_name, number=number)
            added.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in MESSAGES:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = field.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([schema], descriptor_pool.DescriptorPool())


_classes = _message_classes()
Datum, Blob = _classes["Datum"], _classes["Blob"]


def minidb_spans(path: Path) -> Iterator[tuple[int, int]]:
    """The start and the length of each record's value, checked against the size of the file."""
    size, position = path.stat().st_size, 0
    with path.open("rb") as file:
        while position < size:
            file.seek(position)
            header = file.read(HEADER.size)
            key, value = HEADER.unpack(header) if len(header) == HEADER.size else (0, 0)
            start = position + HEADER.size + key
            if key <= 0 or value < 0 or start + value > size:
                raise UsageError(
                    f"{path} is cut short, damaged or not a minidb: "
                    f"the record at byte {position:,} does not fit"
                )
            yield start, value
            position = start + value


def read_span(path: Path, start: int, length: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(length)


def write_minidb_record(file: BinaryIO, key: bytes, value: bytes) -> None:
    file.write(HEADER.pack(len(key), len(value)) + key + value)

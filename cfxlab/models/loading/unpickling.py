"""Read tensors from pickles without running any code that they reference.

torch's safe loader rejects pickle protocol 4 and subclasses of dict. Its zip format holds a pickle and an uncompressed
record for each storage. Many published weights use the legacy format from before torch 1.6, as does each tensor inside
a plain pickle. A legacy file holds five consecutive pickles: a magic number, a version, system information, the
content, and the keys of its storages. Each storage follows, as an eight-byte element count and then the elements.
"""

import io
import mmap
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor

from cfxlab.models.loading.placeholders import InertObject, create_inert_type, decode_placeholders

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
ZIP_HEADER = struct.Struct("<26xHH")  # it ends in the lengths of the name and the extra field that follow it
STORAGE_TYPES = {
    "ComplexFloatStorage": torch.complex64,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class TensorUnpickler(pickle.Unpickler):
    """An unpickler of plain values, ordered dictionaries and tensors. A flat tensor represents a storage."""

    def find_class(self, module: str, name: str) -> Any:
        """Resolve a global of the pickle to a new object, because the pickle can set attributes on the result."""
        match f"{module}.{name}":
            case "collections.OrderedDict":
                return lambda *items: OrderedDict(*items)
            case "torch.storage._load_from_bytes":
                return lambda content: read_legacy(io.BytesIO(content))
            case "torch._utils._rebuild_tensor" | "torch._utils._rebuild_tensor_v2":
                # Unlike `set_`, `as_strided` rejects out-of-bounds access to the storage.
                return lambda storage, offset, shape, stride, *rest: Tensor.as_strided(storage, shape, stride, offset)
            case "torch._utils._rebuild_parameter" | "torch._utils._rebuild_parameter_with_state":
                return lambda tensor, *rest: tensor
            case "torch._tensor._rebuild_from_type_v2":  # `rebuild` is another result of this method
                return lambda rebuild, cls, args, state: rebuild(*args)
        return self.resolve_unknown_class(module, name)

    def resolve_unknown_class(self, module: str, name: str) -> Any:
        """Resolve a global that `find_class` doesn't support. By default, raise an `UnpicklingError`."""
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


class _ContentUnpickler(TensorUnpickler):
    """An unpickler of a legacy file's content. It allocates zeroed storages of at most `capacity_bytes` in total."""

    def __init__(self, file: BinaryIO, capacity_bytes: int) -> None:
        super().__init__(file, encoding="latin1")  # for the strings of Python 2
        self.remaining_bytes = capacity_bytes
        self.buffers: dict[str, bytearray] = {}

    def resolve_unknown_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "torch" and name in STORAGE_TYPES:
            return STORAGE_TYPES[name]
        return create_inert_type(module, name)

    def persistent_load(self, reference: Any) -> Any:
        match reference:
            case ("module", inert_type, *_):
                return inert_type
            case ("storage", torch.dtype() as dtype, str(key), _, int(count), None) if count >= 0:
                if key not in self.buffers:
                    self.remaining_bytes -= count * dtype.itemsize
                    if self.remaining_bytes < 0:
                        raise pickle.UnpicklingError("its tensors are larger than the file")
                    self.buffers[key] = bytearray(count * dtype.itemsize)
                return torch.frombuffer(self.buffers[key], dtype=dtype) if count else torch.empty(0, dtype=dtype)
        raise pickle.UnpicklingError("it holds an unknown storage type")


class _ZipUnpickler(_ContentUnpickler):
    """An unpickler of a zip file's content, whose storages are slices of the memory-mapped file."""

    def __init__(self, records: dict[str, memoryview]) -> None:
        super().__init__(io.BytesIO(records["data.pkl"]), 0)
        self.records = records
        self.storages: dict[tuple[str, torch.dtype], Tensor] = {}

    def persistent_load(self, reference: Any) -> Any:
        _, dtype, key, _, count = reference
        if not isinstance(dtype, torch.dtype):
            return InertObject()
        record = self.records[f"data/{key}"]
        storage = torch.frombuffer(record, dtype=dtype, count=count) if count else torch.empty(0, dtype=dtype)
        return self.storages.setdefault((key, dtype), storage)  # so that `torch.save` writes a shared storage once


def read_raw_torch_file(path: Path) -> tuple[Any, int]:
    """Return the content of a torch file, in which every unknown object is a placeholder, and its pickle protocol."""
    with path.open("rb") as file:
        return _read_raw_zip(file) if file.read(2) == b"PK" else _read_raw_legacy(file)


def read_legacy(file: BinaryIO) -> Any:
    """Read a file in torch's legacy format. Unknown objects, such as training settings, become inert placeholders."""
    return decode_placeholders(_read_raw_legacy(file)[0], {})


def _read_raw_zip(file: BinaryIO) -> tuple[Any, int]:
    data = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    records = {}
    for entry in zipfile.ZipFile(file).infolist():
        start = entry.header_offset + ZIP_HEADER.size + sum(ZIP_HEADER.unpack_from(data, entry.header_offset))
        if entry.compress_type == zipfile.ZIP_STORED:
            records[entry.filename.partition("/")[2]] = data[start : start + entry.file_size]
    if "data.pkl" not in records or records.get("byteorder", b"little") != b"little":
        raise pickle.UnpicklingError("it is a zip file that torch.save didn't write on a little-endian machine")
    return _ZipUnpickler(records).load(), _get_protocol(bytes(records["data.pkl"][:2]))


def _read_raw_legacy(file: BinaryIO) -> tuple[Any, int]:
    file_size = file.seek(0, io.SEEK_END)
    file.seek(0)
    protocol = _get_protocol(file.read(2))
    file.seek(0)
    if TensorUnpickler(file).load() != LEGACY_MAGIC:
        raise pickle.UnpicklingError("it is a plain pickle, which torch.save didn't write")
    TensorUnpickler(file).load()  # the format version
    system_info = TensorUnpickler(file).load()
    reader = _ContentUnpickler(file, file_size)
    content = reader.load()
    keys = TensorUnpickler(file).load()
    if not system_info["little_endian"] or sorted(keys) != sorted(reader.buffers):
        raise pickle.UnpicklingError("it is corrupt")
    for key in keys:
        file.read(8)  # the element count
        if file.readinto(reader.buffers[key]) < len(reader.buffers[key]):  # type: ignore[attr-defined]
            raise pickle.UnpicklingError("it is truncated")
    return content, protocol


def _get_protocol(header: bytes) -> int:
    """Return the protocol in the first two bytes of a pickle. Protocols 0 and 1 declare none, and count as 2."""
    return header[1] if len(header) == 2 and header.startswith(pickle.PROTO) else torch.serialization.DEFAULT_PROTOCOL

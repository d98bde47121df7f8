"""Reads pickles and torch's two file formats, without torch and without running any code.

Every class or function that a pickle names becomes a stub, which only records its arguments and
state. Tensors are read lazily, so an optimizer's state is never decoded.
"""

import io
import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Self, cast

import numpy as np
from numpy.typing import NDArray

from playground.protocol.errors import BadModel

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ITEM_SIZES = {
    "DoubleStorage": 8,
    "FloatStorage": 4,
    "HalfStorage": 2,
    "BFloat16Storage": 2,
    "LongStorage": 8,
    "IntStorage": 4,
    "ShortStorage": 2,
    "CharStorage": 1,
    "ByteStorage": 1,
    "BoolStorage": 1,
}
_FLOATS = {"DoubleStorage": "<f8", "FloatStorage": "<f4", "HalfStorage": "<f2"}


class Stub:
    """An inert placeholder for an object whose class or factory function is `class_name`."""

    class_name = module = ""
    arguments: tuple[Any, ...] = ()
    state: Any
    contents: list[Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        self = super().__new__(cls)
        self.arguments, self.state, self.contents = arguments, None, []
        return self

    def __call__(self, *arguments: Any) -> Stub:
        return Stub(self, *arguments)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.contents.append(value)

    def extend(self, values: list[Any]) -> None:
        self.contents += values

    def get_field(self, name: str) -> Any:
        return self.state.get(name) if isinstance(self.state, dict) else None


@dataclass(frozen=True, slots=True)
class Storage:
    class_name: str
    read: Callable[[], bytes]


@dataclass(frozen=True, slots=True)
class StoredTensor:
    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_float16(self) -> bool:
        return self.storage.class_name == "HalfStorage"

    def read_array(self) -> NDArray[np.float32]:
        class_name = self.storage.class_name
        if class_name == "BFloat16Storage":  # bfloat16 is the upper 16 bits of a float32.
            values = (np.frombuffer(self.storage.read(), "<u2").astype("<u4") << 16).view("<f4")
        elif class_name in _FLOATS:
            values = np.frombuffer(self.storage.read(), _FLOATS[class_name])
        else:
            raise BadModel(f"has weights in a {class_name}. Save the model before quantising it.")
        if math.prod(self.shape) > len(values):
            raise ValueError("a tensor is larger than its storage")
        size = values.itemsize
        # Unlike as_strided, this constructor checks that the view stays inside the buffer.
        strides = [stride * size for stride in self.strides]
        view: NDArray[Any] = np.ndarray(
            self.shape, values.dtype, values, self.offset * size, strides
        )
        return view.astype(np.float32, order="C")


def _rebuild_tensor(
    storage: Storage, offset: int, shape: Any, strides: Any, *_: Any
) -> StoredTensor:
    return StoredTensor(storage, offset, tuple(shape), tuple(strides))


def _create_stub_class(module: str, name: str, *arguments: Any) -> type[Stub]:
    attributes = {"module": module, "class_name": name.rpartition(".")[2], "arguments": arguments}
    return type("Stub", (Stub,), attributes)


def _create_class_from_call(*arguments: Any) -> type[Stub]:
    """Return a stub for the class that the first string in `arguments` names."""
    name = next((argument for argument in arguments if isinstance(argument, str)), "")
    return _create_stub_class("", name, *arguments)


# Builders by pickled global name. `find_class` wraps each in a new lambda, since a pickle can
# mutate the object that it receives.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
    # Protocol 2, which torch uses, has no bytes, and writes them as Latin-1 text.
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    # A class that is nested, or was defined in a notebook, is pickled as a call that returns it.
    "__builtin__.getattr": _create_class_from_call,
    "builtins.getattr": _create_class_from_call,
    "cloudpickle.cloudpickle._make_skeleton_class": _create_class_from_call,
    "dill._dill._create_type": _create_class_from_call,
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], read: Callable[[str], bytes] = lambda key: b"") -> None:
        super().__init__(file, encoding="utf-8")
        self._file, self._read = file, read
        self.storage_types: dict[str, str] = {}  # Storage class names by storage key.

    def load(self) -> Any:
        """Validate sizes first, since pickle allocates whatever a corrupt file declares."""
        start = self._file.tell()
        for opcode, index, _ in pickletools.genops(self._file):
            if opcode.name.endswith("PUT") and cast(int, index) > self._file.tell():
                raise ValueError("a memo index exceeds the file size")
        self._file.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        if builder := _BUILDERS.get(f"{module}.{name}"):
            return lambda *arguments: builder(*arguments)
        return _create_stub_class(module, name)

    def persistent_load(self, reference: Any) -> Any:
        if reference[0] == "module":  # Older torch versions pickle each class's source too.
            return reference[1]
        class_name, key = reference[1].class_name, reference[2]
        self.storage_types[key] = class_name
        return Storage(class_name, lambda: self._read(key))


def load_pickle(path: Path) -> Any:
    """Return the content of a pickle or torch file. Call and use it inside `wrap_errors`."""
    data = path.read_bytes()
    file = io.BytesIO(data)
    if data.startswith(b"PK\x03\x04"):
        return _load_zip(zipfile.ZipFile(file))
    first = _Unpickler(file).load()
    return _load_legacy(file, data) if first == _LEGACY_MAGIC else first


def _load_zip(archive: zipfile.ZipFile) -> Any:
    names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
    # torch never compresses, so no entry that is read can be larger than the file.
    if not names or any(entry.compress_type for entry in archive.infolist()):
        raise BadModel("is a zip archive that torch.save did not write. Unpack it first.")
    directory = names[0].removesuffix(".pkl")
    file = io.BytesIO(archive.read(names[0]))
    return _Unpickler(file, lambda key: archive.read(f"{directory}/{key}")).load()


def _load_legacy(file: IO[bytes], data: bytes) -> Any:
    """Parse torch's legacy format: two headers, the object, storage keys, and sized storages."""
    slices: dict[str, slice] = {}
    _Unpickler(file).load()
    _Unpickler(file).load()
    unpickler = _Unpickler(file, lambda key: data[slices[key]])
    content = unpickler.load()
    keys = _Unpickler(file).load()
    end = file.tell()
    for key in keys:
        start, item_size = end + 8, _ITEM_SIZES[unpickler.storage_types[key]]
        end = start + int.from_bytes(data[end:start], "little") * item_size
        slices[key] = slice(start, end)
    if end > len(data):
        raise EOFError("its tensors end early")
    return content


def iterate_stubs(root: Any) -> Iterator[Stub]:
    """Yield every stub that is reachable from `root`, breadth first.

    A class or function that the pickle only references is yielded as an empty stub.
    """
    queue, seen = [root], {id(root)}
    for item in queue:
        children: Any = ()
        if isinstance(item, type) and issubclass(item, Stub):
            item = item(*item.arguments)
        if isinstance(item, Stub):
            yield item
            children = (item.arguments, item.state, item.contents)
        elif isinstance(item, dict | list | tuple):
            children = item.values() if isinstance(item, dict) else item
        for child in children:
            if isinstance(child, Stub | type | dict | list | tuple) and id(child) not in seen:
                seen.add(id(child))
                queue.append(child)


@contextmanager
def wrap_errors(path: Path) -> Iterator[None]:
    """Convert any error to a `BadModel` whose message starts with `path`."""
    try:
        yield
    except BadModel as error:
        raise BadModel(f"{path} {error}") from error
    except OSError as error:
        raise BadModel(f"Cannot read {path}: {error.strerror}.") from error
    except Exception as error:  # Unpickling corrupt data can raise any exception type.
        raise BadModel(
            f"{path} is cut off or damaged, or was not saved by fastai ({error!s:.80}). "
            "Copy or download it again."
        ) from error

"""Results as netCDF files: a view for people and xarray, and beside it every field, exactly.

docs/files.md describes the format. Nothing is pickled, and loading runs no code from the file.
"""

import contextlib
import dataclasses
import errno
import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from jaxbf._model.wording import brief

if TYPE_CHECKING:
    import xarray as xr

FORMAT_VERSION = 2
_SEAL = b"\njaxbf sha256 "
_SEAL_LENGTH = len(_SEAL) + 64
_GROUP = "jaxbf"
_MAX_INLINE = 64

Kind = TypeVar("Kind", bound=type)
_kinds: dict[str, Callable[..., Any]] = {}


class UnreadableFileError(ValueError):
    """A file is damaged, or was not written by jaxbf."""


def storable(kind: Kind) -> Kind:
    """Let files hold this data class or named tuple."""
    _kinds[kind.__name__] = kind
    return kind


def migration(kind: str, read_fn: Callable[..., Any]) -> None:
    """Have a record that only earlier formats hold read by a function of its fields."""
    _kinds[kind] = read_fn


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    def each(items: Any) -> list[Any]:
        return [_encode(item, arrays) for item in items]

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if type(value) in _kinds.values():
        names = getattr(value, "_fields", None) or [
            f.name for f in dataclasses.fields(value) if f.init
        ]
        fields = {name: _encode(getattr(value, name), arrays) for name in names}
        return {"kind": type(value).__name__, "fields": fields}
    if isinstance(value, Mapping):
        return {"kind": "dict", "keys": each(value), "values": each(value.values())}
    if isinstance(value, tuple | list):
        return {"kind": "list" if isinstance(value, list) else "tuple", "values": each(value)}
    if not isinstance(value, np.ndarray):
        # Such as a distribution among the values of a grid.
        return brief(value)
    if value.dtype.kind in "OU":
        seen: dict[Any, tuple[int, Any]] = {}
        codes = [
            seen.setdefault(item if isinstance(item, str) else id(item), (len(seen), item))[0]
            for item in value.ravel().tolist()
        ]
        return {
            "kind": "objects",
            "values": each(item for _, item in seen.values()),
            "codes": _encode(np.array(codes, int).reshape(value.shape), arrays),
        }
    found: dict[str, Any] = {"kind": "array", "dtype": value.dtype.name, "shape": value.shape}
    if value.size <= _MAX_INLINE:
        return found | {"values": value.ravel().tolist()}
    arrays[name := f"array_{len(arrays)}"] = (
        value.ravel().view(np.uint8) if value.dtype == bool else value.ravel()
    )
    return found | {"variable": name}


def _decode(tree: Any, arrays: Mapping[Any, Any]) -> Any:
    if not isinstance(tree, dict):
        return tree
    kind = tree["kind"]
    if kind == "array":
        flat = tree["values"] if "values" in tree else arrays[tree["variable"]].values
        return np.asarray(flat, tree["dtype"]).reshape(tree["shape"])
    if "fields" in tree:
        return _kinds[kind](
            **{name: _decode(item, arrays) for name, item in tree["fields"].items()}
        )
    values = [_decode(item, arrays) for item in tree["values"]]
    if kind == "dict":
        return dict(zip((_decode(key, arrays) for key in tree["keys"]), values, strict=True))
    if kind == "objects":
        return np.fromiter(values, object, len(values))[_decode(tree["codes"], arrays)]
    return values if kind == "list" else tuple(values)


def to_bytes(value: Any, view: "xr.Dataset | None" = None) -> bytes:
    """The content of a file. It is made in memory, since HDF5 does not survive a full disk."""
    import xarray as xr

    arrays: dict[str, np.ndarray] = {}
    tree = json.dumps(_encode(value, arrays))
    exact = xr.Dataset(
        {name: (f"{name}_index", x) for name, x in arrays.items()}, attrs={"tree": tree}
    )
    view = xr.Dataset() if view is None else view
    # A slash would make a group.
    view = view.rename(
        {n: str(n).replace("/", "_") for n in {*view.variables, *view.dims} if "/" in str(n)}
    )
    buffer: Any = io.BytesIO()
    view.assign_attrs(jaxbf_format=FORMAT_VERSION).to_netcdf(buffer, engine="h5netcdf")
    unfilled = {name: {"_FillValue": None} for name in arrays}
    exact.to_netcdf(buffer, "a", group=_GROUP, engine="h5netcdf", encoding=unfilled)
    return buffer.getvalue() + _seal(buffer.getvalue())


def _seal(body: bytes) -> bytes:
    """The checksum that ends a file. HDF5 records its own length, and ignores what follows."""
    return _SEAL + hashlib.sha256(body).hexdigest().encode()


def from_bytes(content: bytes, name: object) -> Any:
    """What `to_bytes` was given. ``name`` says where the content is from."""
    import xarray as xr

    body, end = content[:-_SEAL_LENGTH], content[-_SEAL_LENGTH:]
    try:
        if end.startswith(_SEAL) and end != _seal(body):
            raise ValueError("its checksum does not match")
        with xr.open_dataset(io.BytesIO(content), engine="h5netcdf", decode_cf=False) as view:
            version = int(view.attrs["jaxbf_format"])
        if version <= FORMAT_VERSION:
            if version > 1 and not end.startswith(_SEAL):
                raise ValueError("its checksum is missing")
            exact = xr.load_dataset(
                io.BytesIO(content), engine="h5netcdf", group=_GROUP, decode_cf=False
            )
            return _decode(json.loads(exact.attrs["tree"]), exact)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise UnreadableFileError(
            f"{name} is damaged or altered, or was not saved by jaxbf ({error}). Use a copy, or "
            "save it again."
        ) from error
    raise ValueError(
        f"{name} has format {version}, and this jaxbf reads up to {FORMAT_VERSION}. Upgrade jaxbf."
    )


def write(path: str | os.PathLike, content: bytes) -> None:
    """Write a file whole or not at all. One that is replaced keeps who may read it."""
    # A link stays a link, to the file whose permissions were chosen.
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        mode = 0o600 if (is_replaced := target.exists()) else 0o666
        if is_replaced and not target.is_file():
            raise OSError(errno.EISDIR if target.is_dir() else errno.EINVAL, "Not a regular file")
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if is_replaced:
                _copy_access(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(source: Path, draft: Path) -> None:
    """Give a draft the owner, group, mode and access list of the file that it replaces."""
    old = source.stat()
    if hasattr(os, "chown"):
        # Only root may give a file away, and others only to a group of their own.
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(draft, owner, group)
    shutil.copystat(source, draft)
    if draft.stat().st_gid != old.st_gid:
        draft.chmod(old.st_mode & 0o707)


def read(path: str | os.PathLike) -> Any:
    """What a file holds."""
    return from_bytes(Path(path).read_bytes(), path)

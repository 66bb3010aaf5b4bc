"""Writing a file whole or not at all."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path

from sysid_nn.errors import SysidError

type FilePath = str | os.PathLike[str]


def write_file(path: FilePath, content: str | bytes) -> None:
    """Replace the file at `path` in one step, so that a failure leaves the old one as it was.

    A pipe or a device is written to, and stays what it is.
    """
    check_not_protected(path)
    target, data = Path(path), content.encode() if isinstance(content, str) else content
    try:
        if target.exists() and not target.is_file():
            target.write_bytes(data)
        else:
            _replace(target.resolve(), data)
    except OSError as error:
        raise _unwritable(path, error) from None


def check_not_protected(path: FilePath) -> None:
    """Refuse a read-only file, which a rename would replace all the same, or a closed folder."""
    try:
        # The mode counts too, since the system lets an administrator write to anything.
        if not (Path(path).stat().st_mode & 0o222 and os.access(Path(path), os.W_OK)):
            raise PermissionError(errno.EACCES, "it is read-only")
    except FileNotFoundError:
        return
    except OSError as error:
        raise _unwritable(path, error) from None


def _replace(target: Path, data: bytes) -> None:
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _unwritable(path: FilePath, error: OSError) -> SysidError:
    return SysidError(f"Cannot write {path}: {error.strerror}. Choose another place.")

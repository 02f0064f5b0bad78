"""Unpacks a model's archive, never writing outside the target folder."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

from rollserve import limits
from rollserve.errors import StartupError
from rollserve.sources.cache import Report

_TAR_HEADER_TYPES = (b"x", b"X", b"g", tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK)


def unpack(archive: Path, target: Path, name: str, report: Report) -> None:
    """`name` identifies the archive in error messages."""
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        (_unpack_zip if is_zip else _unpack_tar)(archive, target, lambda member: report(f"unpacking {member}"))
    except _OverLimitError as error:
        raise StartupError(
            f"The archive {name} is refused: {error}. If it is what it should be, unpack it and serve the folder."
        ) from error
    except _UnsafeMemberError as error:
        raise StartupError(
            f"The archive {name} is refused: {error.args[0]!r} is a device or leads outside it. "
            "Pack the model again from inside its folder, with plain files in place of links."
        ) from error
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error).partition("\n")[0] or "it ends too soon"
        raise StartupError(f"{name} is not a whole .tar.gz or .zip archive ({reason}). Pack it again.") from error


class _UnsafeMemberError(Exception):
    pass


class _OverLimitError(Exception):
    pass


class _SizeLimit:
    def __init__(self, archive: Path) -> None:
        self._max_bytes = max(limits.SMALL_ARCHIVE_BYTES, limits.MAX_ARCHIVE_EXPANSION * archive.stat().st_size)
        self._num_bytes = self._num_members = 0

    def add(self, num_bytes: int, num_members: int) -> None:
        self._num_bytes += num_bytes
        self._num_members += num_members
        if self._num_members > limits.MAX_ARCHIVE_MEMBERS:
            raise _OverLimitError(f"it has more members than the limit of {limits.MAX_ARCHIVE_MEMBERS}")
        if self._num_bytes > self._max_bytes:
            raise _OverLimitError(
                f"it unpacks to more than the limit of {self._max_bytes} bytes ({limits.MAX_ARCHIVE_EXPANSION} times "
                f"its own size, and at least {limits.SMALL_ARCHIVE_BYTES})"
            )


class _TarMember(tarfile.TarInfo):
    def _proc_member(self, archive: tarfile.TarFile) -> Any:
        """tarfile calls this hook after reading a header and before reading the data that follows."""
        if self.size < 0:
            raise tarfile.ReadError("a member has a negative size")
        if self.type in _TAR_HEADER_TYPES and self.size > limits.MAX_ARCHIVE_HEADER_BYTES:
            raise _OverLimitError(f"a header is larger than the limit of {limits.MAX_ARCHIVE_HEADER_BYTES} bytes")
        return super()._proc_member(archive)  # type: ignore[misc]


def is_inside(name: str) -> bool:
    """Whether a relative name, in either system's spelling, stays within its folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


def _unpack_zip(archive: Path, target: Path, report: Report) -> None:
    with zipfile.ZipFile(archive) as members:
        _SizeLimit(archive).add(sum(member.file_size for member in members.infolist()), len(members.infolist()))
        for member in members.infolist():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise _OverLimitError("it is compressed by a method other than deflate, whose expansion has no bound")
            if not is_inside(member.filename) or stat.S_ISLNK(member.external_attr >> 16):
                raise _UnsafeMemberError(member.filename)
            member.filename = member.filename.replace("\\", "/")  # as old Windows tools write it
            report(member.filename)
            members.extract(member, target)


def _unpack_tar(archive: Path, target: Path, report: Report) -> None:
    limit = _SizeLimit(archive)
    with tarfile.open(archive, tarinfo=_TarMember) as members:
        for member in members:
            limit.add(member.offset_data - member.offset + max(0, member.size), 1)
            # Links may only point downwards: chains of upward ones have fooled Python's own filter.
            if not (is_inside(member.name) and is_inside(member.linkname)):
                raise _UnsafeMemberError(member.name)
            report(member.name)
            try:
                members.extract(member, target, filter="data")
            except tarfile.FilterError as error:
                raise _UnsafeMemberError(member.name) from error
        # gzip checks its length and sum only at the end.
        while members.fileobj and (padding := members.fileobj.read(1 << 20)):
            limit.add(len(padding), 0)

"""Unpacks a model's archive, and nothing outside the folder that is meant for it."""

import gzip
import stat
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from rollserve.errors import StartupError
from rollserve.sources.cache import Report


def unpack(archive: Path, target: Path, name: str, report: Report) -> None:
    """`name` is what the user knows the archive as."""
    try:
        with archive.open("rb") as file:
            is_zip = file.read(2) == b"PK"
        (_unpack_zip if is_zip else _unpack_tar)(archive, target, lambda member: report(f"unpacking {member}"))
    except _UnsafeMemberError as error:
        raise StartupError(
            f"The archive {name} is refused: {error.args[0]!r} is a device or leads outside it. "
            "Pack the model again from inside its folder, with plain files in place of links."
        ) from error
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, EOFError, RuntimeError) as error:
        reason = str(error).splitlines()[0]
        raise StartupError(f"{name} is not a whole .tar.gz or .zip archive ({reason}). Pack it again.") from error


class _UnsafeMemberError(Exception):
    pass


def is_inside(name: str) -> bool:
    """Whether a relative name, in either system's spelling, stays within its folder."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and ".." not in path.parts


def _unpack_zip(archive: Path, target: Path, report: Report) -> None:
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            if not is_inside(member.filename) or stat.S_ISLNK(member.external_attr >> 16):
                raise _UnsafeMemberError(member.filename)
            member.filename = member.filename.replace("\\", "/")  # as old Windows tools write it
            report(member.filename)
            members.extract(member, target)


def _unpack_tar(archive: Path, target: Path, report: Report) -> None:
    with tarfile.open(archive) as members:
        for member in members:
            # Links may only point downwards: chains of upward ones have fooled Python's own filter.
            if not (is_inside(member.name) and is_inside(member.linkname)):
                raise _UnsafeMemberError(member.name)
            report(member.name)
            try:
                members.extract(member, target, filter="data")
            except tarfile.FilterError as error:
                raise _UnsafeMemberError(member.name) from error
        while members.fileobj and members.fileobj.read(1 << 20):  # gzip checks its length and sum only at the end
            pass

"""List and extract the files of a download: in directories, in zip archives, or in archives within archives."""

import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from daunet.errors import DaunetError
from daunet.imaging import list_files

MAX_EXTRACTED_BYTES = 100 * 10**9  # per archive; CC-359's largest has 4.2 GB
MAX_ARCHIVE_DEPTH = 2  # Google Drive packs a directory of archives into another archive
MACOS_METADATA_DIRECTORY = "__MACOSX"


@dataclass(frozen=True)
class DownloadedFile:
    """A file on disk, or a member of an open archive."""

    virtual_path: PurePosixPath  # with archives as directories; for classification and messages only
    size: int  # in bytes, uncompressed
    source: Path | tuple[zipfile.ZipFile, zipfile.ZipInfo]

    def extract(self, staging_directory: Path) -> Path:
        """Return the path of the file, extracting an archive member into `staging_directory` first.

        The member's directory names are not used, so that an archive cannot write outside `staging_directory`.
        """
        if isinstance(self.source, Path):
            return self.source
        archive, member = self.source
        path = Path(tempfile.mkdtemp(dir=staging_directory), self.virtual_path.name)
        with _convert_zip_errors(self.virtual_path), archive.open(member) as reader, path.open("wb") as writer:
            shutil.copyfileobj(reader, writer, 2**20)  # zipfile yields no more than the size that was checked
        return path


@contextmanager
def open_download(download: Path, staging_directory: Path) -> Iterator[list[DownloadedFile]]:
    """Yield all files in the directory or archive `download`, except hidden ones and the workspace's datasets.

    Archives stay open until the block ends. Nested ones are extracted into `staging_directory`.
    """
    paths = [download] if download.is_file() else list_files(download, "**/*", exclude=[staging_directory.parent])
    files: dict[Path, DownloadedFile] = {}  # by resolved directory, since two links may lead to the same one
    for path in paths:
        if path.is_file() and MACOS_METADATA_DIRECTORY not in path.relative_to(download).parts:
            file = DownloadedFile(PurePosixPath(path.absolute().as_posix()), path.stat().st_size, path)
            files.setdefault(path.parent.resolve() / path.name, file)
    with ExitStack() as stack:
        yield [member for file in files.values() for member in _expand_archive(file, staging_directory, stack, 0)]


def _expand_archive(file: DownloadedFile, directory: Path, stack: ExitStack, depth: int) -> Iterator[DownloadedFile]:
    """Yield the members of `file` recursively, or `file` itself if it is not an archive."""
    if file.virtual_path.suffix.lower() != ".zip" or depth == MAX_ARCHIVE_DEPTH:
        yield file
        return
    with _convert_zip_errors(file.virtual_path):
        archive = stack.enter_context(zipfile.ZipFile(file.extract(directory)))
    if (total_size := sum(member.file_size for member in archive.infolist())) > MAX_EXTRACTED_BYTES:
        raise DaunetError(
            f"{file.virtual_path} declares {total_size / 10**9:,.0f} GB of contents, over the limit of "
            f"{MAX_EXTRACTED_BYTES / 10**9:.0f} GB. Download it again, or move it out of the directory."
        )
    for member in archive.infolist():
        parts = [part for part in member.filename.replace("\\", "/").split("/") if part not in ("", ".")]
        if not (member.is_dir() or any(part.startswith(".") or part == MACOS_METADATA_DIRECTORY for part in parts)):
            member_file = DownloadedFile(file.virtual_path.joinpath(*parts), member.file_size, (archive, member))
            yield from _expand_archive(member_file, directory, stack, depth + 1)


@contextmanager
def _convert_zip_errors(path: PurePosixPath) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise DaunetError(f"{path} is damaged or truncated. Download it again.") from error
    except RuntimeError as error:
        raise DaunetError(f"{path} is encrypted or has an unsupported compression. Extract and remove it.") from error

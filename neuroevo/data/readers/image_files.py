"""Listing of the image files in a directory or zip archive, and of the split and class that each path implies."""

import io
import os
import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from neuroevo.core.errors import InputError, format_names, wrap_read_errors

_LEGACY_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm")
_JPEG_ALIASES = (".jfif", ".jif", ".jpe", ".pjpeg", ".pjp", ".mpo")
SUFFIXES = (*_LEGACY_SUFFIXES, *_JPEG_ALIASES, ".avif", ".apng", ".jp2", ".j2k", ".pbm", ".pnm", ".pfm", ".tga", ".qoi")
MAX_MEMBER_BYTES = 2**28
_MAX_BUFFERED_BYTES = 2**24
_SYSTEM_FILE = re.compile(r"(?:^|/)(?:\.|__MACOSX|@eaDir/|(?i:thumbs\.db|desktop\.ini)$)")
_SPLIT_DIRECTORY = re.compile(r"(?:^|[\W_])(train|test|val)(?:ing|id|idation)?(?:$|[\W_]|set$)", re.IGNORECASE)
_ZIP_UTF8_FLAG = 0x800


class LabeledFile(NamedTuple):
    """An image's split, relative path and class label."""

    split: str
    name: str
    label: str


@dataclass(frozen=True)
class ImageFiles:
    """The files at `path`, and a function that opens one by name."""

    path: Path
    names: list[str]  #: Image paths: sorted, relative to `path`, with forward slashes.
    open_file: Callable[[str], IO[bytes]]
    other_names: Sequence[str] = ()  #: Paths of other files, and of directories, which end in a slash.

    def describe_skipped(self) -> list[str]:
        """Return notes on the files that are not images, and on the directories that contain no image."""
        notes = []
        suffixes = Counter(os.path.splitext(name)[1].lower() for name in self.other_names if not name.endswith("/"))
        if suffixes:
            most_common = format_names([suffix for suffix, _ in suffixes.most_common()], 5)
            notes.append(f"Skipped files that have no image suffix: {suffixes.total():,} ({most_common}).")
        without_images = _list_directories(self.other_names) - _list_directories(self.names) - {PurePosixPath()}
        if topmost := sorted(str(directory) for directory in without_images if directory.parent not in without_images):
            notes.append(f"Skipped directories that contain no readable image: {format_names(topmost, 10)}.")
        return notes


@contextmanager
def open_image_files(path: Path, is_legacy: bool = False) -> Iterator[ImageFiles]:
    """Open a directory, a zip archive or one image file.

    With `is_legacy`, list only the files that a run without a stored pixel type was trained on, so that it resumes.
    """

    def select_images(all_names: list[str], open_file: Callable[[str], IO[bytes]]) -> ImageFiles:
        visible = {name for name in all_names if not _SYSTEM_FILE.search(name)}
        names = {name for name in visible if name.lower().endswith(_LEGACY_SUFFIXES if is_legacy else SUFFIXES)}
        if not names:
            contents = f" It contains {format_names(sorted(visible), 5)}." if visible else ""
            raise InputError(f"{path} contains no images ({', '.join(SUFFIXES)}).{contents}")
        return ImageFiles(path, sorted(names), open_file, sorted(visible - names))

    if path.is_dir():
        names: list[str] = []
        for directory, subdirectories, files in os.walk(path, followlinks=True, onerror=_raise_read_error):
            subdirectories[:] = [name for name in subdirectories if not _SYSTEM_FILE.search(f"{name}/")]
            prefix = "".join(f"{part}/" for part in Path(directory).relative_to(path).parts)
            names += [prefix + name for name in (*files, *(f"{name}/" for name in subdirectories))]
        yield select_images(names, lambda name: (path / name).open("rb"))
    elif path.suffix.lower() == ".zip":
        with wrap_read_errors(path), zipfile.ZipFile(path) as archive:
            members = {info.filename if is_legacy else _normalize_name(info): info for info in archive.infolist()}
            image_files = select_images(list(members), lambda name: _open_member(archive, members[name]))
            for name in image_files.names:
                if (size := members[name].file_size) > MAX_MEMBER_BYTES:
                    raise InputError(
                        f"{name!r} in {path} expands to {size:,} bytes; the limit for one image in a zip is "
                        f"{MAX_MEMBER_BYTES:,}."
                    )
            yield image_files
    else:
        yield ImageFiles(path, [path.name], lambda _: path.open("rb"))


def _raise_read_error(error: OSError) -> None:
    with wrap_read_errors(error.filename):
        raise error


def _normalize_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _ZIP_UTF8_FLAG:  # macOS writes UTF-8 without the flag, and zipfile then assumes cp437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/").removeprefix("./").lstrip("/")


def _open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Open `member`. A large one is streamed, so that a non-image fails before it is expanded."""
    if member.file_size > _MAX_BUFFERED_BYTES:
        return archive.open(member)
    with archive.open(member) as stream:
        return io.BytesIO(stream.read(member.file_size))  # Without a size, zipfile inflates past the declared one.


def _list_directories(names: Sequence[str]) -> set[PurePosixPath]:
    directories = map(PurePosixPath, {name.rpartition("/")[0] for name in names})
    return {ancestor for directory in directories for ancestor in (directory, *directory.parents)}


def label_files(files: ImageFiles, is_legacy: bool = False) -> tuple[list[LabeledFile], list[str]]:
    """Return the files of a CLASS/image or SPLIT/CLASS/image layout, sorted by split, and notes on skipped ones."""
    paths = _strip_common_directories({name: PurePosixPath(name).parts[:-1] for name in files.names})
    if not any(len(parts) > 1 and _get_split(parts[0]) for parts in paths.values()):
        top_names = {parts[0] for parts in paths.values() if parts}
        if not top_names or (not is_legacy and _are_split_names(top_names)):
            raise InputError(f"The images in {files.path} need one directory for each class.")
        return [_label_file(files, "train", name, parts) for name, parts in paths.items()], []

    groups: defaultdict[str, dict[str, tuple[str, ...]]] = defaultdict(dict)
    for name, parts in paths.items():
        groups[parts[0] if parts else ""][name] = parts[1:]
    class_keys: set[str] = set()
    labeled, notes = [], []
    for directory in sorted(groups, key=lambda directory: _get_split(directory) != "train"):
        split, group = _get_split(directory), groups[directory]
        group = group if is_legacy else _strip_common_directories(group, class_keys)
        keys = {_get_class_key(parts[0]) for parts in group.values() if parts}
        if split is None:  # Subdirectories could be classes, in which case the layout is ambiguous, and refused.
            has_labels = bool(keys - {_get_class_key(directory)})
        else:
            class_keys |= keys if split == "train" else set()
            has_labels = is_legacy or split == "train" or bool(keys & class_keys if class_keys else keys)
        unlabeled = {name for name, parts in group.items() if not has_labels or (split == "test" and not parts)}
        if unlabeled:
            notes.append(
                f"Skipped images with no labels in {(directory or '.') + '/'!r}: {len(unlabeled):,}, such as "
                f"{min(unlabeled)!r}, which is not in the directory of a training class."
            )
        labeled += [_label_file(files, split, name, parts) for name, parts in group.items() if name not in unlabeled]
    return sorted(labeled), notes


def _label_file(files: ImageFiles, split: str | None, name: str, parts: tuple[str, ...]) -> LabeledFile:
    if split is None or not parts:
        raise InputError(f"{name!r} in {files.path} is outside the class directories, so it has no label.")
    return LabeledFile(split, name, parts[0])


def _strip_common_directories(
    paths: dict[str, tuple[str, ...]], class_keys: Collection[str] = ()
) -> dict[str, tuple[str, ...]]:
    """Remove the leading directories that all `paths` share, but not a known class, nor a path's last directory."""
    while len(roots := {parts[:1] for parts in paths.values()}) == 1 and all(len(p) > 1 for p in paths.values()):
        if _get_class_key(roots.pop()[0]) in class_keys:
            break
        paths = {name: parts[1:] for name, parts in paths.items()}
    return paths


def _get_split(directory_name: str) -> str | None:
    match = _SPLIT_DIRECTORY.search(directory_name)
    return match[1].lower() if match else None


def _are_split_names(directory_names: set[str]) -> bool:
    splits = set(map(_get_split, directory_names))
    return None not in splits and len(splits) > 1


def _get_class_key(directory_name: str) -> str:
    return directory_name.strip().casefold().lstrip("0")

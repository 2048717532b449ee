"""Checksums of journal lines and weights, and the recovery instructions for a run that fails a check."""

import json
import shlex
import zlib
from pathlib import Path

import safetensors

from neuroevo.core.errors import InputError
from neuroevo.storage.schema import JsonObject, encode_record

_CHECKSUM_KEY = b',"crc32":'
JOURNAL_BACKUP = "journal.backup"
RESTART_REMEDY = "To train again, repeat the command with a new --out."


def encode_line(record: JsonObject) -> bytes:
    """Return one line of JSON whose last field, `crc32`, is the checksum of the bytes before it."""
    body = json.dumps(record, default=encode_record, separators=(",", ":"), allow_nan=False).encode()[:-1]
    return b"%b%b%d}\n" % (body, _CHECKSUM_KEY, zlib.crc32(body))


def decode_line(line: bytes) -> JsonObject:
    """Return the record in `line`, or raise ValueError if it is corrupt. Version 0.1.0 wrote no checksums."""
    record = json.loads(line)
    if "crc32" in record and record["crc32"] != zlib.crc32(line[: line.rfind(_CHECKSUM_KEY)]):
        raise ValueError("checksum mismatch")
    return record


def verify_weights(content: bytes, expected_checksum: int | None) -> None:
    """Raise ValueError if `content` is corrupt. Without a checksum, only the file's structure can be checked."""
    if expected_checksum is None:
        try:
            safetensors.deserialize(content)
        except safetensors.SafetensorError as error:
            raise ValueError(str(error)) from error
    elif zlib.crc32(content) != expected_checksum:
        raise ValueError("checksum mismatch")


def describe_journal_restore(journal_path: Path) -> str:
    """Return the sentence that tells the user how to restore the journal."""
    if (backup_path := journal_path.with_name(JOURNAL_BACKUP)).is_file():
        return f"Restore the journal with `{shlex.join(['cp', str(backup_path), str(journal_path)])}`."
    return "Restore the journal from a backup."


def make_line_error(journal_path: Path, line_number: int, cause: Exception) -> InputError:
    """Return the error for a corrupt journal line, with the commands that recover the run."""
    command = shlex.join(["sed", "-i.bak", f"{line_number}d", str(journal_path)])
    return InputError(
        f"Cannot read line {line_number} of {journal_path}: it is corrupt ({type(cause).__name__}: {cause}). "
        f"{describe_journal_restore(journal_path)} If that is not possible, remove the line with `{command}`; "
        f"the models that it records are lost. {RESTART_REMEDY}"
    )


def make_weights_error(weights_path: Path, condition: str) -> InputError:
    """Return the error for a weights file whose `condition` is missing or corrupt."""
    return InputError(
        f"The weights file {weights_path} is {condition}. Restore it from a backup, or select another model with "
        f"--pick ID. {RESTART_REMEDY}"
    )


def make_resume_error(explanation: str) -> InputError:
    """Return the error that refuses to resume a damaged run."""
    return InputError(f"Cannot resume, and nothing was deleted. {explanation} {RESTART_REMEDY}")

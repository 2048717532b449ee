"""Reading and writing a run directory: any number of readers, one writer. docs/runs.md describes the format."""

import gc
import io
import json
import os
import time
import zlib
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Self

import numpy as np

from neuroevo.core.budget import Clock
from neuroevo.core.errors import InputError, wrap_read_errors
from neuroevo.core.records import REPEATED_LOSS, CompletedTrial
from neuroevo.storage import integrity, schema
from neuroevo.storage.locking import is_locked, require_posix, try_lock
from neuroevo.storage.migrations import upgrade_manifest
from neuroevo.storage.run_state import RunState

_MANIFEST_FILE, _JOURNAL_FILE, _SNAPSHOT_FILE, LOG_FILE = "run.json", "journal.jsonl", "recap.json", "neuroevo.log"
_SPLITS_FILE, _WEIGHTS_DIRECTORY, _STAGING_FILE = "splits.npz", "weights", "partial.tmp"
RUN_ENTRY_NAMES = (
    *(_MANIFEST_FILE, _JOURNAL_FILE, _SNAPSHOT_FILE, LOG_FILE),
    *(_SPLITS_FILE, _WEIGHTS_DIRECTORY, _STAGING_FILE, integrity.JOURNAL_BACKUP),
)
_LINES_BETWEEN_SNAPSHOTS = 3000
_LOCK_ATTEMPTS, _LOCK_RETRY_SECONDS = 20, 0.05  # A reader holds the lock briefly, to test whether a driver holds it.
_TAIL_BYTES = 256


def is_run_entry(path: Path) -> bool:
    """Return whether the absolute `path`, existing or not, is one of a run's files or is in its weights directory."""
    parents = (entry.parent for entry in (path, *path.parents) if entry.name.lower() in RUN_ENTRY_NAMES)
    return any((parent / name).is_file() for parent in parents for name in (_MANIFEST_FILE, _JOURNAL_FILE))


class RunDirectory:
    """Read access to a run, which may still be in progress."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.state = RunState()
        self._byte_offset = self._line_count = 0
        self._is_truncated = False
        self._stored_format: int | None = None  # None until the manifest has been read.

    @property
    def has_manifest(self) -> bool:
        """Whether the directory contains run.json. Its content is not validated."""
        return (self.path / _MANIFEST_FILE).is_file()

    def read_manifest(self) -> schema.JsonObject:
        """Return run.json in the current format. Raise InputError if it is missing, corrupt or of a newer format."""
        if not self.has_manifest:
            raise InputError(f"{self.path} is not a run directory: it has no {_MANIFEST_FILE}.")
        with wrap_read_errors(path := self.path / _MANIFEST_FILE):
            manifest = upgrade_manifest(stored := json.loads(path.read_bytes()), self.path)
            self._stored_format, self.state.primary_metric = stored["format"], manifest["goal"]["lead"]
        return manifest

    def read_journal(self) -> RunState:
        """Apply the new journal lines and return the state. An incomplete last line is skipped."""
        self._require_primary_metric()
        with self._open_journal() as journal, disable_garbage_collection():
            journal.seek(self._byte_offset)
            for line in journal:
                if not line.endswith(b"\n"):
                    break
                try:
                    self.state.apply_event(integrity.decode_line(line))
                except Exception as error:
                    raise integrity.make_line_error(self.path / _JOURNAL_FILE, self._line_count + 1, error) from error
                self._byte_offset, self._line_count = self._byte_offset + len(line), self._line_count + 1
        return self.state

    def load_snapshot(self) -> Self:
        """Skip to the latest valid snapshot. The state then has the totals and every trial that has weights."""
        self._require_primary_metric()
        with suppress(OSError, ValueError, KeyError):  # The snapshot is only a cache of the journal.
            snapshot = schema.decode_snapshot(integrity.decode_line((self.path / _SNAPSHOT_FILE).read_bytes()))
            if snapshot.tail_checksum == self._compute_tail_checksum(snapshot.byte_offset):
                for event in snapshot.events:
                    self.state.apply_event(event)
                self._byte_offset, self._line_count = snapshot.byte_offset, snapshot.line_count
        return self

    def find_journal_damage(self) -> str | None:
        """Read the journal, and return a description of the events that it has lost and the remedy, or None."""
        stored_ids = (
            self.list_checkpoint_ids()
        )  # Listed first: a running driver records a trial before it saves weights.
        unrecorded_ids = stored_ids - self.read_journal().trials.keys()
        self._is_truncated = any(self._get_weights_path(trial_id).exists() for trial_id in unrecorded_ids)
        if self._is_truncated:
            return self.describe_damage(f"it has no record of {self._get_weights_path(min(unrecorded_ids))}")
        return self.describe_damage("some lines refer to missing ones") if self.state.has_gap else None

    def list_usable_trials(self) -> list[CompletedTrial]:
        """Return the successful trials, without those whose weights were deleted if they could be on the front.

        They could if the journal has lost events, or if the rule for repeated rows excludes what dominated them.
        """
        completed_trials = self.read_journal().completed_trials
        has_repeated_rows = any(REPEATED_LOSS in completed.result.metrics for completed in completed_trials[:1])
        if (self._is_truncated or self.state.has_gap or has_repeated_rows) and (
            stored_ids := self.list_checkpoint_ids()
        ):
            return [completed for completed in completed_trials if completed.id in stored_ids]
        return completed_trials

    def has_driver(self) -> bool:
        """Return whether a writer currently holds the lock."""
        with self._open_journal() as journal:
            return is_locked(journal)

    def read_weights(self, trial_id: int) -> bytes:
        """Return a trial's safetensors file. Raise InputError if it is missing or corrupt."""
        if not (path := self._get_weights_path(trial_id)).exists():
            raise integrity.make_weights_error(path, "missing")
        with wrap_read_errors(path):
            content = path.read_bytes()
        try:
            integrity.verify_weights(content, self.state.weights_checksums.get(trial_id))
        except ValueError as error:
            raise integrity.make_weights_error(path, f"corrupt ({error})") from error
        return content

    def list_checkpoint_ids(self) -> set[int]:
        """Return the ids of the trials that have a weights file."""
        return {
            int(path.stem) for path in (self.path / _WEIGHTS_DIRECTORY).glob("*.safetensors") if path.stem.isdecimal()
        }

    def read_split_indices(self) -> dict[str, np.ndarray]:
        """Return the row indices of each data split."""
        with (
            wrap_read_errors(self.path / _SPLITS_FILE),
            np.load(self.path / _SPLITS_FILE, allow_pickle=False) as splits,
        ):
            return dict(splits)

    def validate_output_directory(self) -> None:
        """Raise InputError if `path` has files, but neither run.json nor the empty journal of an interrupted launch."""
        journal_path = self.path / _JOURNAL_FILE
        is_partially_created = journal_path.is_file() and journal_path.stat().st_size == 0
        if self.has_manifest or is_partially_created or not self.path.exists():
            return
        if any(entry.name != LOG_FILE for entry in self.path.iterdir()):
            raise InputError(f"{self.path} holds other files, and no run. Set --out to a new or empty directory.")

    def _require_primary_metric(self) -> None:
        """Read the manifest once before any result is decoded, because it names the metric that is the loss."""
        if self._stored_format is None and self.has_manifest:
            self.read_manifest()

    def _get_weights_path(self, trial_id: int) -> Path:
        return self.path / _WEIGHTS_DIRECTORY / f"{trial_id}.safetensors"

    def _open_journal(self) -> BinaryIO:
        if not (path := self.path / _JOURNAL_FILE).exists():
            remedy = integrity.describe_journal_restore(path)
            raise InputError(f"{path} is missing. {remedy} {integrity.RESTART_REMEDY}")
        with wrap_read_errors(path):
            return path.open("rb")

    def describe_damage(self, evidence: str) -> str:
        """Return a message that the journal is incomplete, with the `evidence` and the remedy."""
        path = self.path / _JOURNAL_FILE
        return f"{path} is truncated or lacks lines: {evidence}. {integrity.describe_journal_restore(path)}"

    def _compute_tail_checksum(self, offset: int) -> int:
        """Return the CRC-32 of the bytes before `offset`, which detects a journal edit after a snapshot."""
        with self._open_journal() as journal:
            journal.seek(max(0, offset - _TAIL_BYTES))
            return zlib.crc32(journal.read(min(offset, _TAIL_BYTES)))


class RunWriter(RunDirectory):
    """Exclusive write access, as a context manager. Its `flock` on the journal ends when the process does."""

    def __init__(self, path: Path, clock: Clock) -> None:
        super().__init__(path)
        require_posix()
        self.clock = clock
        self._has_unsynced_lines = False
        self._backup: BinaryIO | None = None
        if self.has_manifest:
            self._open_journal().close()  # Opening it to append would recreate a deleted journal.
        try:
            path.mkdir(parents=True, exist_ok=True)
            self.validate_output_directory()
            self._journal = (path / _JOURNAL_FILE).open("ab")
        except OSError as error:
            raise InputError(f"Cannot write the run to {path}: {error.strerror}.") from error

    def __enter__(self) -> Self:
        try:
            self._acquire_lock()
            self._require_primary_metric()  # This also refuses a newer format before its journal is modified.
            if (damage := self.find_journal_damage()) and self._is_truncated:
                raise integrity.make_resume_error(damage)
            self._check_unrecorded_results()
            self._check_backup_length()
            self.clock.previous_seconds, self._initial_offset = self.state.clock, self._byte_offset
            (self.path / _SNAPSHOT_FILE).unlink(missing_ok=True)  # It may cover lines that a crash lost.
            self._snapshot_line_count = 0
            self._journal.truncate(self._byte_offset)
            (self.path / _WEIGHTS_DIRECTORY).mkdir(exist_ok=True)
            self._checkpoint_ids = self.list_checkpoint_ids()
        except BaseException:
            self._journal.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for file in filter(None, (self._backup, self._journal)):
            with suppress(OSError):  # The only unflushed data is a write that has already failed.
                file.close()

    def create_run(self, manifest: Mapping[str, object], split_indices: Mapping[str, np.ndarray]) -> None:
        """Write splits.npz and then run.json, whose presence marks the run as created."""
        splits = io.BytesIO()
        np.savez(splits, allow_pickle=False, **split_indices)
        self._write_atomically(self.path / _SPLITS_FILE, splits.getvalue())
        self._write_manifest(schema.encode_manifest(manifest))

    def verify_resumable(self, trial_ids: Set[int]) -> None:
        """Raise InputError unless the weights of each successful trial in `trial_ids` are stored and intact."""
        if self.read_manifest()["problem"] == "function":  # A minimize run stores no weights.
            return
        for trial_id in sorted(trial_ids & {completed.id for completed in self.state.completed_trials}):
            if trial_id not in self._checkpoint_ids:
                cause = f"{self._get_weights_path(trial_id)} is missing. If it was deleted, restore it from a backup."
                raise integrity.make_resume_error(f"{cause} Otherwise {self.describe_damage('it is out of date')}")
            self.read_weights(trial_id)

    def commit_launch(self) -> None:
        """Upgrade run.json to the current format and start the journal backup. Call it once the launch is accepted."""
        if self._stored_format != schema.RUN_FORMAT:
            self._write_manifest(self.read_manifest())
        backup_path = self.path / integrity.JOURNAL_BACKUP
        self._write_atomically(backup_path, (self.path / _JOURNAL_FILE).read_bytes())
        self._backup = backup_path.open("ab")

    def revert_launch(self) -> None:
        """Remove the lines that this writer appended, so that a refused launch leaves a finished run finished."""
        self._journal.truncate(self._initial_offset)

    def append_event(self, event: str, durable: bool = True, **fields: object) -> None:
        """Write an event and apply it to the state. With `durable`, sync the journal to disk before returning."""
        line = integrity.encode_line(schema.encode_event(event, round(self.clock(), 3), fields))
        with self._wrap_write_errors():
            for file in filter(None, (self._journal, self._backup)):
                file.write(line)
                file.flush()
        self._has_unsynced_lines = True
        if durable:
            self._sync_journal()
        self._byte_offset, self._line_count = self._byte_offset + len(line), self._line_count + 1
        # The JSON round trip gives this launch the same values that a resumed one would read.
        self.state.apply_event(json.loads(line))

    def save_weights(self, trial_id: int, weights: bytes) -> int:
        """Write a trial's weights, and return the checksum to record in the journal."""
        self._sync_journal()  # After a power failure, weights without an `asked` line would imply a truncated journal.
        self._write_atomically(self._get_weights_path(trial_id), weights)
        self._checkpoint_ids.add(trial_id)
        return zlib.crc32(weights)

    def retain_checkpoints(self, trial_ids: Set[int]) -> None:
        """Delete the weights of all trials but `trial_ids`, and write a snapshot of those trials if one is due."""
        for trial_id in self._checkpoint_ids.difference(trial_ids):
            self._get_weights_path(trial_id).unlink(missing_ok=True)
            self._checkpoint_ids.remove(trial_id)
        # The snapshot is written last: a reader treats weights that it does not list as a truncated journal.
        if self._line_count >= self._snapshot_line_count + _LINES_BETWEEN_SNAPSHOTS:
            events = self.state.create_snapshot_events(trial_ids)
            tail_checksum = self._compute_tail_checksum(self._byte_offset)
            snapshot = schema.Snapshot(self._byte_offset, self._line_count, events, tail_checksum)
            self._write_atomically(self.path / _SNAPSHOT_FILE, integrity.encode_line(schema.encode_snapshot(snapshot)))
            self._snapshot_line_count = self._line_count

    def _check_unrecorded_results(self) -> None:
        """Raise InputError if more jobs have weights but no `done` line than crashes explain: one for each launch."""
        state, stored_ids = self.state, self.list_checkpoint_ids()
        pending_jobs = (job for job in state.jobs.values() if job.id not in state.results)
        job_count = sum(any(trial.id in stored_ids for trial in job.trials) for job in pending_jobs)
        if job_count > len(state.launches):
            raise integrity.make_resume_error(self.describe_damage(f"it lacks {job_count} jobs' results"))

    def _check_backup_length(self) -> None:
        """Raise InputError if the journal is a prefix of a backup with more lines, which a launch would overwrite."""
        backup_path = self.path / integrity.JOURNAL_BACKUP
        if not self.has_manifest or not backup_path.is_file() or backup_path.stat().st_size <= self._byte_offset:
            return
        with wrap_read_errors(backup_path), self._open_journal() as journal:
            backup, content = backup_path.read_bytes(), journal.read(self._byte_offset)
        if backup.startswith(content) and (line_count := backup.count(b"\n", len(content))):
            evidence = f"{integrity.JOURNAL_BACKUP} has {line_count} more lines"
            raise integrity.make_resume_error(self.describe_damage(evidence))

    def _sync_journal(self) -> None:
        if self._has_unsynced_lines:
            with self._wrap_write_errors():
                os.fsync(self._journal.fileno())
            self._has_unsynced_lines = False

    def _write_manifest(self, manifest: schema.JsonObject) -> None:
        self._write_atomically(self.path / _MANIFEST_FILE, json.dumps(manifest, indent=1).encode())
        self._stored_format, self.state.primary_metric = manifest["format"], manifest["goal"]["lead"]

    def _write_atomically(self, path: Path, content: bytes) -> None:
        with self._wrap_write_errors():
            with (self.path / _STAGING_FILE).open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            (self.path / _STAGING_FILE).replace(path)

    @contextmanager
    def _wrap_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "The results so far are safe; once the cause is fixed, the same command resumes the run."
            raise OSError(f"Cannot write to {self.path}: {error.strerror}. {advice}") from error

    def _acquire_lock(self) -> None:
        for _ in range(_LOCK_ATTEMPTS):
            if try_lock(self._journal, exclusive=True):
                return
            time.sleep(_LOCK_RETRY_SECONDS)
        raise InputError(f"Another search is running in {self.path}. Wait for it, or choose another --out.")


@contextmanager
def disable_garbage_collection() -> Iterator[None]:
    """Disable garbage collection, which would repeatedly scan the millions of live objects of a long journal."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

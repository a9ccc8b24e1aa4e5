"""A trial's evaluations as a TensorBoard log."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from normjax.studies._record import Record


@contextlib.contextmanager
def logging_to(folder: Path | None) -> Iterator[Callable[[Record], None]]:
    """Gives a function that logs a record's new rows. The new log replaces any older ones."""
    if folder is None:
        yield lambda record: None
        return
    from tensorboardX.event_file_writer import EventsWriter
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.summary import scalar

    folder.mkdir(parents=True, exist_ok=True)
    older_logs = list(folder.glob("events.out.tfevents.*.normjax"))
    # Not a SummaryWriter: that queues events for a thread, and its `flush` does not wait for it.
    writer = EventsWriter(str(folder.absolute() / "events"), f".{uuid.uuid4().hex}.normjax")
    rows_written = 0

    def log(record: Record) -> None:
        nonlocal rows_written
        for row in record.rows[rows_written:]:
            step = int(row["step"])
            for name in sorted(row.keys() - {"step"}):
                summary = scalar(name, row[name])
                writer.write_event(Event(wall_time=time.time(), step=step, summary=summary))
        rows_written = len(record.rows)
        writer.flush()

    with contextlib.closing(writer):
        # A start at step 0 makes a TensorBoard that is already running forget the older log.
        start = SessionLog(status=SessionLog.START)
        writer.write_event(Event(wall_time=time.time(), step=0, session_log=start))
        yield log
    for path in older_logs:
        path.unlink()

"""Writes files so that a failure loses nothing."""

import shutil
import uuid
from pathlib import Path


def write_whole(path: Path, text: str) -> None:
    """A regular file holds all of `text` afterwards, or is as it was."""
    # The name of a user's file may hold bytes that are not text.
    contents = text.encode(errors="backslashreplace")
    if path.exists() and not path.is_file():
        path.write_bytes(contents)
        return
    path = path.resolve()
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_bytes(contents)
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)

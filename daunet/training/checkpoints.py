"""Saving and loading the checkpoints of a run."""

import io
import logging
import zipfile
from pathlib import Path
from typing import Any

import torch

from daunet.errors import DaunetError
from daunet.storage import write_atomically

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Checkpoints:
    """The last two checkpoints in `directory`. At every moment of a save, an intact earlier one stays on disk."""

    def __init__(self, directory: Path) -> None:
        self.latest, self.previous = directory / "checkpoint.pt", directory / "checkpoint_before.pt"

    def save(self, state: dict[str, Any]) -> None:
        """Write `state`, the result of `Engine.state_dict`, as the latest checkpoint."""
        buffer = io.BytesIO()  # torch.save to a path reports a full disk as a RuntimeError instead of an OSError
        torch.save({"format_version": FORMAT_VERSION, **state}, buffer)
        with write_atomically(self.latest) as temporary_file:
            temporary_file.write_bytes(buffer.getbuffer())
            if _is_intact(self.latest):
                self.latest.replace(self.previous)

    def load(self) -> dict[str, Any] | None:
        """Return the newest intact checkpoint with its tensors on the CPU, or None if there is none."""
        for path in filter(Path.exists, (self.latest, self.previous)):
            if _is_intact(path):
                state = torch.load(path, map_location="cpu", weights_only=True)
                if (version := state["format_version"]) != FORMAT_VERSION:
                    raise DaunetError(f"{path} has format version {version}, not {FORMAT_VERSION}. Upgrade daunet.")
                return state
            log.warning("%s is damaged. Resuming from an earlier checkpoint if there is one, else from step 0.", path)
        return None

    def remove(self) -> None:
        """Delete both checkpoints."""
        self.latest.unlink(missing_ok=True)
        self.previous.unlink(missing_ok=True)


def _is_intact(path: Path) -> bool:
    """Verify the CRC checksums that torch.save stores, which torch.load does not."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, OSError, RuntimeError, EOFError, ValueError):
        return False

"""The code that all commands share: argument parsing, terminal logging, and error reporting without tracebacks."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

import daunet
from daunet.errors import DaunetError
from daunet.workspace import decode_filename

OUT_OF_MEMORY_ADVICE = (
    "Close other programs or use a device with more memory (--device). For training, reduce batch_size or "
    "patch_size in plan.json."
)


def create_parser(description: str | None, workspace: bool = True) -> argparse.ArgumentParser:
    """Return a parser, with --workspace if `workspace`. It omits unused options, so that the API's defaults apply."""
    parser = argparse.ArgumentParser(description=description, argument_default=argparse.SUPPRESS)
    if workspace:
        help_text = "directory of datasets and results (default: $DAUNET_WORKSPACE, else ./daunet_workspace)"
        parser.add_argument("--workspace", metavar="DIR", help=help_text)
    return parser


def run_command(function_name: str, parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> int:
    """Parse `argv`, and call the API function `function_name` with the options as keyword arguments.

    The function is passed by name because its lookup imports torch, which would delay `--help`.

    Returns:
        The exit status: 0 on success, 1 after an error message, 130 after Ctrl-C. argparse itself exits with 2.
    """
    arguments = vars(parser.parse_args(argv))
    log, handler = logging.getLogger("daunet"), _TerminalHandler()
    previous_level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(handler)

    def report_error(message: object) -> None:  # not through the logger, which is silenced on ranks above 0
        handler.emit(logging.LogRecord(log.name, logging.ERROR, "", 0, message, None, None))

    try:
        getattr(daunet, function_name)(**arguments)
    except (DaunetError, OSError) as error:
        report_error(error)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        detail = str(error).strip().partition("\n")[0].rstrip(".") or "an allocation failed"
        report_error(f"Out of memory ({detail}). {OUT_OF_MEMORY_ADVICE}")
        return 1
    except KeyboardInterrupt:
        report_error("Interrupted. Repeat the command to resume.")
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
    return 0


class MergePairs(argparse.Action):
    """Merges the (key, value) arguments of all uses of an option into a dictionary. Rejects conflicting values."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, pairs: Any, _: Any = None
    ) -> None:
        merged = vars(namespace).setdefault(self.dest, {})
        for key, value in pairs:
            if merged.setdefault(key, value) != value:
                raise argparse.ArgumentError(self, f"{key} is given twice, as {merged[key]} and {value}")


class StoreOnce(argparse.Action):
    """Rejects an option that is repeated with another value. argparse's default would silently drop the first."""

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, value: Any, _: Any = None
    ) -> None:
        if vars(namespace).setdefault(self.dest, value) != value:
            raise argparse.ArgumentError(self, "expected once; run the command once for each value")


class _TerminalHandler(logging.Handler):
    """Writes INFO records to stdout, and warnings and errors to stderr. A failing stream never aborts a command."""

    def emit(self, record: logging.LogRecord) -> None:
        stream, text = sys.stdout, self.format(record)
        if record.levelno >= logging.WARNING:
            stream, text = sys.stderr, f"{record.levelname.lower()}: {text}"
        if stream is None:  # closed at startup
            return
        encoding = stream.encoding or "utf-8"
        text = decode_filename(text).encode(encoding, "backslashreplace").decode(encoding)
        try:
            print(text, file=stream, flush=True)
        except OSError:  # a closed pipe or terminal, or a full disk; the interpreter's last flush must not fail either
            with open(os.devnull, "wb") as null_device:  # noqa: PTH123
                os.dup2(null_device.fileno(), stream.fileno())


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, MemoryError):  # importing torch would fail now
        return True
    from daunet.devices import is_out_of_memory

    return is_out_of_memory(error)

"""The `streamsvm` command: signals, exit codes and one-line errors around the commands."""

import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack

from streamsvm.cli.arguments import parse_arguments

EXIT_FAILURE = 1
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(arguments)
    received_signals: list[int] = []

    def handle_signal(signal_number: int, _: object) -> None:
        received_signals.append(signal_number)
        if len(received_signals) == 1:  # schedulers repeat the signal, which must not interrupt cleanup
            raise KeyboardInterrupt

    with ExitStack() as handler_stack, warnings.catch_warnings():
        for signal_number in _STOP_SIGNALS:
            handler_stack.callback(signal.signal, signal_number, signal.signal(signal_number, handle_signal))
        warnings.showwarning = lambda message, *_, **__: _print_message(f"warning: {message}")
        try:
            # Imported lazily, so that --help is fast and SIGINT is handled during the import.
            from streamsvm.cli import commands

            getattr(commands, f"run_{options.command}")(options)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more at exit
            return 128 + signal.SIGPIPE
        except (Exception, KeyboardInterrupt) as error:
            if options.traceback:
                raise
            if not received_signals:  # libraries wrap KeyboardInterrupt in their own exceptions
                _print_message(f"error: {_format_error(error)}")
                return EXIT_FAILURE
            is_resumable = options.command == "predict" or getattr(options, "work_dir", None)
            _print_message(
                f"stopped by {signal.Signals(received_signals[0]).name}."
                + " The same command resumes." * bool(is_resumable)
            )
            return 128 + received_signals[0]
    return 0


def _format_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, ValueError | OSError | ImportError | RuntimeError | IndexError):
        return str(error)
    return f"{type(error).__name__}: {error} (--traceback prints the stack trace)"


def _print_message(message: str) -> None:
    print("streamsvm:", *message.split(), file=sys.stderr, flush=True)

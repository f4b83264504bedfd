"""The `sameloss` command. It imports very little until it is ready to handle Ctrl-C."""

import os
import sys
from collections.abc import Sequence

from sameloss.common.errors import UsageError
from sameloss.suite.cli import bisection
from sameloss.suite.launch import signals
from sameloss.suite.report import streams


def main(argv: Sequence[str] | None = None) -> int:
    with signals.held():
        signals.listen()
        streams.open_closed_ones()
        words = list(sys.argv[1:] if argv is None else argv)
        bisects = words[:1] != ["check"] and "--bisect" in words
        try:
            return _run(words)
        except BrokenPipeError:  # as in `sameloss list | head`
            return bisection.STOP if bisects else 1
        except (UsageError, OSError) as error:
            streams.complain(error)
            return bisection.status_after(error) if bisects else 2
        except KeyboardInterrupt:
            streams.complain("interrupted")
            return bisection.STOP if bisects else 1
        except SystemExit as mistyped:  # from the parser
            if bisects and mistyped.code:
                return bisection.STOP
            raise
        finally:
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except OSError:
                    streams.discard(stream)
            if argv is None:  # the process is ours, and ends here
                signals.ignore()


def _run(argv: list[str]) -> int:
    from pathlib import Path

    from sameloss.suite.cli.parsing import parse
    from sameloss.suite.launch import shortage

    # The referee's matrices are tiny, and the cores belong to the ranks.
    if argv[:1] != ["check"]:  # `check` must pass on the user's environment unchanged
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Signals are still held here, since an import may swallow a KeyboardInterrupt or wrap it.
    command, arguments = parse(argv)
    with signals.allowed():
        with shortage.named(getattr(arguments, "out", None) or Path()):
            status = int(command.main(arguments))
        sys.stdout.flush()
    return status

"""The entry point of `torchmend` and `python -m torchmend`."""

import contextlib
import gc
import io
import os
import sys

from torchmend.commands import torchmend


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # Syntax trees are millions of objects that live until `processing` lets go of them.
    gc.disable()
    try:
        torchmend(prog_name="torchmend")
    except OSError as error:
        from torchmend.terminal import complain

        with contextlib.suppress(OSError):
            complain(f"{error.filename or 'stopped'}: {error.strerror or error}")
        # A normal exit would try to write the output again, and fail with a traceback.
        os._exit(2)
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()

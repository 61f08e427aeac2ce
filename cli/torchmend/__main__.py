"""The entry point of `torchmend` and `python -m torchmend`."""

import gc
import io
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
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()

"""Runs programs on real torch, and compares what they return."""

import multiprocessing
import os
import runpy
import sys
import traceback
import warnings

import torch
import torch._dynamo  # Optimizers import it lazily; load it once, before forking.

torch.set_num_threads(1)


def assert_same(before, after, tolerance=0.0):
    if isinstance(before, torch.Tensor):
        # The stride of a dimension of size 1 means nothing.
        strided = before.layout is torch.strided and before.numel() > 0 and 1 not in before.shape
        torch.testing.assert_close(
            after, before, rtol=tolerance, atol=tolerance, check_stride=strided, equal_nan=True
        )
        assert after.requires_grad == before.requires_grad
    elif isinstance(before, dict):
        assert_same(list(before.items()), list(after.items()), tolerance)
    elif isinstance(before, list | tuple):
        for old, new in zip(before, after, strict=True):
            assert_same(old, new, tolerance)
    else:
        assert (type(after), after) == (type(before), before)


def call_source(source, entry="main"):
    namespace = {"__name__": "program"}
    exec(compile(source, "program", "exec"), namespace)
    torch.manual_seed(0)
    return namespace[entry]()


def call_folder(folder, entry):
    """Call a function of the folder's main.py, which may import its neighbours."""
    known = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        function = runpy.run_path(str(folder / "main.py"))[entry]
        torch.manual_seed(0)
        return function()
    finally:
        sys.path.remove(str(folder))
        for name in set(sys.modules) - known:
            path = vars(sys.modules[name]).get("__file__")
            if isinstance(path, str) and path.startswith(str(folder)):
                del sys.modules[name]


def in_own_process(check):
    """Some programs change torch's global state."""
    context = multiprocessing.get_context("fork")
    failures = context.SimpleQueue()

    def run():
        warnings.simplefilter("ignore")
        sys.dont_write_bytecode = True
        try:
            check()
            failures.put("")
        except BaseException:
            failures.put(traceback.format_exc()[-4000:])
        os._exit(0)

    process = context.Process(target=run)
    process.start()
    process.join(120)
    process.kill()
    assert not failures.empty(), "the program crashed or hung"
    failure = failures.get()
    assert not failure, failure

"""`trace` records what real runs do, and `--trace` acts on it."""

import json
import shutil
import sys

import pytest

from cases import CASES, FIXTURES, kind_of, lay_out, name_of, sources, tolerance_of
from commands import LOADING, findings, run, write
from programs import assert_same, call_folder, in_own_process

LOAD = (
    LOADING
    + """

def main():
    model = torch.nn.Linear(3, 2)
    load(model, {"weight": torch.randn(2, 3), "bias": torch.randn(2)})
    return model
"""
)
# One interpreter imports torch once, and forks for each program.
EACH = """
import os, runpy, sys, torch, torch._dynamo
for folder in sys.argv[1:]:
    if os.fork() == 0:
        sys.path.insert(0, folder)
        runpy.run_path(folder + "/main.py")["main"]()
        os._exit(0)
    assert os.wait()[1] == 0, folder
"""
TRACED = [
    case
    for case in CASES
    if "def main(" in (case / "main.py" if case.is_dir() else case).read_text()
]


def trace(folder, *command, output="trace.json", **options):
    return run(folder, "trace", "-o", output, "--", sys.executable, *command, **options)


def traced_findings(folder, source, call="main()"):
    write(folder, {"main.py": source})
    assert trace(folder, "-c", f"import main; main.{call}").returncode == 0
    return findings(folder, "--trace", "trace.json")


def test_traced_cases_keep_their_results(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    folders = {case: lay_out(case, tmp_path / name_of(case).replace("/", "_")) for case in TRACED}
    for folder in folders.values():
        (folder / "pyproject.toml").unlink()
    done = trace(tmp_path, "-c", EACH, *folders.values())
    assert done.returncode == 0, done.err
    for folder in folders.values():
        shutil.copytree(folder, tmp_path / "before" / folder.name)
    assert (
        run(tmp_path, "fix", "--yes", "--trace", "trace.json", "--exclude", "before").returncode
        == 0
    )
    for case, folder in folders.items():
        before = tmp_path / "before" / folder.name

        def compare(case=case, before=before, folder=folder):
            try:
                assert_same(
                    call_folder(before, "main"), call_folder(folder, "main"), tolerance_of(case)
                )
            except Exception as error:
                raise AssertionError(name_of(case)) from error

        in_own_process(compare)
        if kind_of(case) == "other":
            assert sources(folder) == sources(before), name_of(case)
    assert "p.copy_(checkpoint[name])" in (tmp_path / "data_optin_load_weights/main.py").read_text()
    assert "out_steps.append(h)" in (tmp_path / "loops_fix_rnn_time_major/main.py").read_text()


def test_verdicts(tmp_path):
    source = """import torch

class Box:
    def __init__(self):
        setattr(self, "da" + "ta", torch.ones(1))

def always(thing):
    return thing.data + 1

def sometimes(thing):
    return thing.data + 1

def never(model, value):
    model.weight.data = value

def hidden(model):
    model.weight.data.mul_(2)

def cast(model):
    model.weight.data = model.weight.data.to("cpu")

def moved(model, value):
    model.weight.data = value.to("cpu")

def shared(model, value):
    model.weight.data = value

def resized(model, value):
    model.weight.data = value

def aliased(model):
    return model.weight.data

def main():
    call = lambda name, *given: globals()[name](*given)
    for _ in range(3):
        call("always", torch.ones(1))
    call("sometimes", Box())
    call("sometimes", torch.ones(1))
    model = torch.nn.Linear(2, 2)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    call("hidden", model)
    call("aliased", model).add_(1)
    loss.backward()
    call("cast", torch.nn.Linear(2, 2))
    call("moved", torch.nn.Linear(2, 2), torch.ones(2, 2))
    value = torch.ones(2, 2)
    call("shared", model, value)
    value.add_(1)
    call("resized", torch.nn.Linear(2, 2), torch.ones(3, 2))
"""
    found = {f["line"]: f for f in traced_findings(tmp_path, source)}
    expected = {
        8: ("safe", "observed in 3 calls"),
        11: ("manual", "not always one"),
        14: ("unsafe", "never ran"),
        17: ("unsafe", "failed its version check"),
        20: ("manual", "cast or move"),
        23: ("unsafe", "may cast or move in another setup"),
        26: ("unsafe", "observed in 1 call"),
        29: ("unsafe", "no process group"),
        32: ("unsafe", "failed its version check"),
    }
    for line, (safety, words) in expected.items():
        assert found[line]["safety"] == safety and words in found[line]["message"], found[line]


def test_output_and_status_pass_through_and_a_crash_keeps_the_evidence(tmp_path):
    write(tmp_path, {"main.py": LOAD})
    script = "import main, os; main.main(); print('[out]', flush=True); os.kill(os.getpid(), 9)"
    done = trace(tmp_path, "-c", script)
    assert (done.returncode, done.out) == (137, "[out]\n")
    assert trace(tmp_path, "-c", "import main; main.main(); raise SystemExit(3)").returncode == 3
    (finding,) = findings(tmp_path, "--trace", "trace.json")
    assert finding["safety"] == "safe" and "observed in 4 calls" in finding["message"]


def test_workers_pytest_and_the_users_sitecustomize(tmp_path):
    test = """import builtins, multiprocessing, main

def work():
    main.main()

def test_workers():
    assert builtins.customized
    for method in ("fork", "spawn"):
        worker = multiprocessing.get_context(method).Process(target=work)
        worker.start()
        worker.join()
        assert worker.exitcode == 0
"""
    own = "import builtins\nbuiltins.customized = True\n"
    write(tmp_path, {"main.py": LOAD, "test_it.py": test, "site/sitecustomize.py": own})
    done = trace(tmp_path, "-m", "pytest", "-q", env={"PYTHONPATH": str(tmp_path / "site")})
    assert done.returncode == 0, done.out
    assert "observed in 4 calls" in findings(tmp_path, "--trace", "trace.json")[0]["message"]


def test_the_recorder_keeps_no_tensor_alive_and_stores_no_values(tmp_path):
    source = """import gc, weakref, torch
from torch.multiprocessing.reductions import StorageWeakRef

def main():
    w = torch.full((3,), 1234.5, requires_grad=True)
    value = torch.full((3,), 1234.5)
    references = [StorageWeakRef(t.untyped_storage()) for t in (w, value)]
    alias, tensor = w.data, weakref.ref(w)
    w.data = value
    (w * w).sum().backward()
    del w, value, alias
    gc.collect()
    assert tensor() is None and all(reference.expired() for reference in references)
"""
    assert len(traced_findings(tmp_path, source)) == 2
    assert "1234" not in json.dumps(
        [s["sites"] for s in json.loads((tmp_path / "trace.json").read_text())["sources"]]
    )


def test_compiled_code_runs_under_the_recorder(tmp_path):
    source = """import torch

def scale(x):
    return x * x.data

def main():
    x = torch.ones(2, requires_grad=True)
    torch.compile(scale, backend="aot_eager", fullgraph=True)(x).sum().backward()
    assert x.grad.tolist() == [1, 1]

    def broken(x):
        y = x * 2
        y.data = y.data + 1
        return y

    assert torch.compile(broken, backend="eager")(x).tolist() == [3, 3]
"""
    assert traced_findings(tmp_path, source)


def test_two_ranks_stay_in_sync(tmp_path):
    source = """import torch, torch.distributed as dist

def flatten(model):
    flat = torch.cat([p.detach().reshape(-1) for p in model.parameters()])
    for p, part in zip(model.parameters(), flat.split([p.numel() for p in model.parameters()])):
        p.data = part.view_as(p)
    return flat

def shrink(model, backup):
    for name, p in model.named_parameters():
        backup[name] = p.data
        p.data = p.data * 0.9

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Linear(3, 2)
flat = flatten(model)
assert flat.data_ptr() == model.weight.data_ptr()
model = torch.nn.parallel.DistributedDataParallel(model)
shrink(model, {})
for _ in range(2):
    model.zero_grad()
    model(torch.full((1, 3), dist.get_rank() + 1.0)).sum().backward()
    assert model.module.weight.grad.eq(1.5).all()
del model
dist.destroy_process_group()
"""
    write(tmp_path, {"main.py": source})
    command = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        "main.py",
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    assert trace(tmp_path, *command, env=loopback).returncode == 0
    run(tmp_path, "fix", "--yes", "--trace", "trace.json")
    fixed = (tmp_path / "main.py").read_text()
    assert "p.set_(part.view_as(p))" in fixed and "p.data = p.data * 0.9" in fixed
    assert trace(tmp_path, *command, output="again.json", env=loopback).returncode == 0


@pytest.mark.parametrize("trace_file", sorted(FIXTURES.glob("traces/*.json")), ids=lambda p: p.stem)
def test_every_format_version_opens_and_goes_stale_with_its_source(tmp_path, trace_file):
    source = (FIXTURES / "traces/recorded.py").read_text()
    write(tmp_path, {"recorded.py": source.replace("\n", "\r\n")})
    assert (
        "observed in 4 calls"
        in findings(tmp_path, "--trace", trace_file, "--trace", trace_file)[0]["message"]
    )
    write(tmp_path, {"recorded.py": source + "# Changed.\n"})
    done = run(tmp_path, "check", "--trace", trace_file)
    assert "recorded.py: changed since it was traced" in done.err and "[unsafe]" in done.out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("print(1)", "not a trace file"),
        ("[]", "not a trace file"),
        ('{"format": "torchmend-trace", "version": 1, "sources": [1]}', "not a trace file"),
        ('{"format": "torchmend-trace", "version": 99}', "needs a newer torchmend"),
    ],
)
def test_what_is_no_trace_is_refused_and_not_overwritten(tmp_path, content, cause):
    write(tmp_path, {"other.json": content})
    for done in (
        run(tmp_path, "check", "--trace", "other.json"),
        trace(tmp_path, "-V", output="other.json"),
    ):
        assert done.returncode == 2 and "other.json: " in done.err and cause in done.err
    assert (tmp_path / "other.json").read_text() == content


def test_a_missing_command_is_named(tmp_path):
    done = run(tmp_path, "trace", "-o", "t.json", "--", "no-such-command")
    assert done.returncode == 2 and "no-such-command: cannot be run" in done.err

"""`trace` records what real runs do, and `--trace` acts on it."""

import os
import shutil
import subprocess
import sys

import pytest

from cases import CASES, FIXTURES, kind_of, lay_out, name_of, sources, tolerance_of
from commands import LOADING, findings, run, write
from programs import assert_same, call_folder, in_own_process
from torchmend_codemods.trace.evidence import load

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


def calls(folder):
    path = folder / "main.py"
    seen = load([folder / "trace.json"]).observations(str(path), path.read_text())
    return [each.calls for each in seen.values()]


def test_traced_cases_keep_their_results(tmp_path):
    (tmp_path / "pyproject.toml").touch()
    folders = {
        case: lay_out(case, tmp_path / f"{case.parent.name}_{case.name}".replace(".", "_"))
        for case in TRACED
    }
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
    changed = []
    for case, folder in folders.items():
        before = tmp_path / "before" / folder.name

        def compare(case=case, before=before, folder=folder):
            results = call_folder(before, "main"), call_folder(folder, "main")
            assert_same(*results, tolerance_of(case))

        try:
            in_own_process(compare)
        except AssertionError as error:
            changed.append(f"{name_of(case)}: {str(error).splitlines()[-1]}")
        if kind_of(case) == "other":
            assert sources(folder) == sources(before), name_of(case)
    assert not changed, "\n".join(changed)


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

def cast(model, value):
    model.weight.data = value

def main():
    call = lambda name, *given: globals()[name](*given)
    for _ in range(3):
        call("always", torch.ones(1))
    call("sometimes", Box())
    call("sometimes", torch.ones(1))
    model = torch.nn.Linear(2, 2)
    loss = model(torch.ones(1, 2, requires_grad=True)).sum()
    call("hidden", model)
    loss.backward()
    call("cast", torch.nn.Linear(2, 2), torch.ones(2, 2).double())
"""
    found = {f["line"]: f for f in traced_findings(tmp_path, source)}
    assert found[8]["safety"] == "safe" and "observed in 3 calls" in found[8]["message"]
    assert found[11]["safety"] == "manual" and found[14]["safety"] == "unsafe"
    assert found[17]["safety"] in ("unsafe", "manual") and "version check" in found[17]["message"]
    assert found[20]["safety"] == "manual" and "float32 to float64" in found[20]["message"]


def test_a_traced_assignment_is_exact_or_raises_beyond_its_run(tmp_path):
    source = """import torch

def bound(module, value):
    module.low.data = value

def main(value):
    module = torch.nn.Module()
    module.low = torch.nn.Parameter(torch.zeros(2), requires_grad=False)
    globals()["bound"](module, value)
    return module.low
"""
    (finding,) = traced_findings(tmp_path, source, "main(main.torch.ones(2))")
    assert finding["safety"] == "safe" and finding["traced"] is True
    assert findings(tmp_path)[0]["traced"] is False
    run(tmp_path, "fix", "--yes", "--trace", "trace.json")
    fixed = (tmp_path / "main.py").read_text()
    assert "with torch.inference_mode():\n        module.low.set_(value)" in fixed
    check = """from main import main, torch
value = torch.ones(3)
assert main(value).data_ptr() == value.data_ptr()
try: main(torch.ones(2, dtype=torch.int64))
except RuntimeError: raise SystemExit(7)
"""
    assert subprocess.run([sys.executable, "-c", check], cwd=tmp_path).returncode == 7


def test_a_trace_leaves_a_loop_its_guards(tmp_path):
    source = """import torch

def fill(cell, x):
    out = torch.zeros(3, 2)
    for t in range(3):
        out[t] = cell(x[t])
    return out

def main():
    globals()["fill"](torch.nn.Linear(2, 2), torch.ones(3, 2)).sum().backward()
"""
    assert traced_findings(tmp_path, source) == findings(tmp_path) != []
    assert run(tmp_path, "diff", "--trace", "trace.json").out == run(tmp_path, "diff").out != ""


def test_evidence_outlives_the_fix_and_a_formatter(tmp_path):
    source = """import torch

def step(model, value):
    model.bias.data.zero_()
    model.weight.data = value

def main():
    globals()['step'](torch.nn.Linear(2, 2), torch.ones(2, 2).double())
"""
    assert len(traced_findings(tmp_path, source)) == 2
    assert "1 site fixed" in run(tmp_path, "fix", "--yes", "--trace", "trace.json").err
    subprocess.run([sys.executable, "-m", "ruff", "format", "-q"], cwd=tmp_path, check=True)
    done = run(tmp_path, "check", "--trace", "trace.json")
    assert "float32 to float64" in done.out and "warning" not in done.err

    path = tmp_path / "main.py"
    path.write_text(path.read_text().replace("= value", "= value * 2"))
    done = run(tmp_path, "check", "--trace", "trace.json")
    assert "float64" not in done.out and "main.py: changed since it was traced" in done.err


@pytest.mark.parametrize("send", ["os.kill(os.getppid(), 1)", "os.killpg(0, 1)"])
def test_a_hang_up_keeps_the_evidence(tmp_path, send):
    write(tmp_path, {"main.py": LOAD})
    script = f"import main, os, time; main.main(); {send}; time.sleep(60)"
    assert trace(tmp_path, "-c", script, start_new_session=True).returncode == 129
    assert calls(tmp_path) == [2]


def test_output_and_status_pass_through_and_a_crash_keeps_the_evidence(tmp_path):
    write(tmp_path, {"main.py": LOAD})
    script = "import main, os; main.main(); print('[out]', flush=True); os.kill(os.getpid(), 9)"
    done = trace(tmp_path, "-c", script)
    assert (done.returncode, done.out) == (137, "[out]\n")
    assert trace(tmp_path, "-c", "import main; main.main(); raise SystemExit(3)").returncode == 3
    assert calls(tmp_path) == [4]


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
    search = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    done = trace(tmp_path, "-m", "pytest", "-q", env={"PYTHONPATH": search})
    assert done.returncode == 0, done.out
    assert calls(tmp_path) == [4]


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
    assert "1234.5" not in (tmp_path / "trace.json").read_text()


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


def test_a_receiver_that_only_the_trace_knows_waits_if_a_graph_held_it(tmp_path):
    source = """import torch

def halve(thing):
    thing.data.mul_(0.5)

def main():
    w = torch.ones(2, requires_grad=True)
    kept = (w * w).sum()
    eval("halve")(w)
"""
    assert [each["safety"] for each in traced_findings(tmp_path, source)] == ["unsafe"]


def test_two_ranks_stay_in_sync(tmp_path):
    source = """import os, torch, torch.distributed as dist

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
dist.barrier()
os._exit(0)  # Gloo's threads can abort an orderly exit.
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
    assert "p.data =" not in fixed and fixed.count("torch.inference_mode()") == 2
    assert trace(tmp_path, *command, output="again.json", env=loopback).returncode == 0


@pytest.mark.parametrize("trace_file", sorted(FIXTURES.glob("traces/*.json")), ids=lambda p: p.stem)
def test_every_format_version_opens_and_goes_stale_with_its_source(tmp_path, trace_file):
    source = (FIXTURES / "traces/recorded.py").read_text()
    # This caller leaves the dtype open, for the trace to settle.
    caller = "import torch\nfrom recorded import load\nload(model, torch.load(path))\n"
    write(tmp_path, {"recorded.py": source.replace("\n", "\r\n"), "resume.py": caller})
    assert (
        "observed in 4 calls"
        in findings(tmp_path, "--trace", trace_file, "--trace", trace_file)[0]["message"]
    )
    write(tmp_path, {"recorded.py": source.replace("[name]", "[name].t()")})
    done = run(tmp_path, "check", "--trace", trace_file)
    assert "recorded.py: changed since it was traced" in done.err and "[unsafe]" in done.out


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("print(1)", "not a trace file"),
        ("[]", "not a trace file"),
        ('{"format": "torchmend-trace", "version": 1, "sources": [1]}', "not a trace file"),
        (
            '{"format": "torchmend-trace", "version": 2, "sources": [{"sites": {"1": {}}}]}',
            "not a trace file",
        ),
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

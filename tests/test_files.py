"""Files as people really save them, and files that cannot be processed."""

import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commands import LEGACY, MENDED, PLAIN, TORCHMEND, findings, on_terminal, run, write
from torchmend_codemods import SourceError, migrate

# Long enough for function bodies to be parsed on demand.
PADDING = "".join(
    f'def helper_{n}():\n    """\nA doc.\n    """\n    return {n}\n\n\n' for n in range(90)
)
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("torch\n", "torch\r\n").encode(),
    "mixed at the site": lambda text: text.replace("\n", "\r\n").replace("\r", "", 1).encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n# é\n{text}".encode("latin-1"),
    "gbk": lambda text: f"# -*- coding: gbk -*-\n# 权重\n{text}".encode("gbk"),
    "tabs": lambda text: text.replace("    ", "\t").encode(),
    "two spaces": lambda text: text.replace("    ", "  ").encode(),
    "form feed": lambda text: text.replace("\ndef", "\f\n\fdef").encode(),
    "line separator": lambda text: f"# a\u2028b\x85c\n{text}".encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "non-ASCII name": lambda text: (
        text.replace("for p in", "for é_param in").replace(" p.", " é_param.").encode()
    ),
    "odd spacing": lambda text: f"try : pass\nexcept OSError : pass\n{text}".encode(),
    "long": lambda text: (PADDING + text + PADDING).encode(),
}


@pytest.mark.parametrize("how", SAVED_AS)
def test_fix_and_the_patch_change_only_the_statement(tmp_path, how):
    name, save = "sub folder/é [x].py", SAVED_AS[how]
    fixed, patched = (write(tmp_path / each, {name: save(LEGACY)}) for each in "ab")
    assert run(fixed, "fix", "--yes").returncode == 0
    subprocess.run(["git", "apply"], input=run(patched, "diff").stdout, cwd=patched, check=True)
    assert (fixed / name).read_bytes() == (patched / name).read_bytes() == save(MENDED)


def test_columns_count_characters(tmp_path):
    write(tmp_path, {"a.py": "import torch\ndef f(m): return 'é权', m.weight.data\n"})
    assert [(f["path"], f["line"], f["column"]) for f in findings(tmp_path, "./a.py")] == [
        ("a.py", 2, 24)
    ]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad.py", LEGACY + "print 'x'\n", "Python 2"),
        ("bad.py", PADDING + "def f():\n    print 'x'\n" + LEGACY, "Python 2"),
        ("bad.py", LEGACY + "x.cuda(async=True)\n", "non_blocking"),
        ("bad.py", b"# \xe9\n\n\n" + LEGACY.encode(), "wrong encoding"),
        ("bad.py", b"# coding: nonsense\n", "wrong encoding"),
        ("bad.py", b"\x7fELF\0\0", "binary"),
        ("bad.py", LEGACY + "x = " + "1 + " * 20_000 + "1\n", "limit"),
        ("bad.py", LEGACY + "x = " + "(" * 500 + ")" * 500, "limit"),
        ("bad.py", b"#" * 10_000_001, "limit of 10 MB"),
        ("bad.ipynb", '{"cells": [', "broken notebook"),
        ("bad.ipynb", '{"worksheets": []}', "broken notebook"),
    ],
    ids=lambda value: str(value)[-14:],
)
def test_a_bad_file_is_named_and_the_rest_is_done(tmp_path, name, content, cause):
    write(tmp_path, {name: content, "good.py": LEGACY})
    before = (tmp_path / name).read_bytes()
    assert run(tmp_path, "check").returncode == 2
    done = run(tmp_path, "fix", "--yes")
    (line,) = (line for line in done.err.splitlines() if name in line)
    assert done.returncode == 2 and cause in line
    assert ((tmp_path / name).read_bytes(), (tmp_path / "good.py").read_text()) == (before, MENDED)


def test_which_files_without_a_site_are_parsed(tmp_path):
    assert run(write(tmp_path, {"a.py": "def f(:\n"}), "check").returncode == 2
    write(tmp_path, {f"{n}.py": "" for n in range(50)})
    assert run(tmp_path, "check").returncode == 0
    assert run(tmp_path, "check", ".", "a.py").returncode == 2
    write(tmp_path, {"a.py": PADDING + "def f():\n    print 'x'\n" + LEGACY})
    assert run(tmp_path, "check").returncode == 2


def test_a_sum_of_600_terms_is_ordinary():
    terms = " + ".join(["p.data"] * 600)
    source = LEGACY.replace(".clamp_(-1, 1)", f" = {terms}")
    assert migrate(source, unsafe=True).source.count(".data") == 0
    with pytest.raises(SourceError, match="limit of 1000"):
        migrate(source.replace("= p.data", "= " + "1 + " * 500 + "p.data"))


def test_modes_and_links_are_kept(tmp_path):
    write(tmp_path, {"real/a.py": LEGACY})
    (tmp_path / "real/a.py").chmod(0o750)
    (tmp_path / "link.py").symlink_to("real/a.py")
    assert "1 site fixed" in run(tmp_path, "fix", "--yes", "link.py", "real").err
    assert (tmp_path / "link.py").is_symlink() and (tmp_path / "link.py").read_text() == MENDED
    assert (tmp_path / "real/a.py").stat().st_mode & 0o777 == 0o750
    assert os.listdir(tmp_path / "real") == ["a.py"]


def test_a_read_only_file_stays(tmp_path):
    (write(tmp_path, {"a.py": LEGACY}) / "a.py").chmod(0o444)
    done = run(tmp_path, "fix", "--yes")
    assert done.returncode == 2 and "a.py: not written: it is read-only" in done.err
    assert (tmp_path / "a.py").read_text() == LEGACY


def test_a_write_that_runs_out_of_room_leaves_the_file_whole(tmp_path):
    write(tmp_path, {"a.py": LEGACY})
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))  # noqa: E731
    done = run(tmp_path, "fix", "--yes", preexec_fn=limit, env={"PYTHONDONTWRITEBYTECODE": "1"})
    assert done.returncode == 2 and "a.py: not written" in done.err
    assert os.listdir(tmp_path) == ["a.py"] and (tmp_path / "a.py").read_text() == LEGACY


def test_a_file_that_changed_after_the_preview_is_not_overwritten(tmp_path):
    def edit_and_agree(_):
        (tmp_path / "a.py").write_text("edited = True\n")
        return "y"

    status, screen = on_terminal(write(tmp_path, {"a.py": LEGACY}), "fix", answers=[edit_and_agree])
    assert status == 2 and "changed after it was read" in screen
    assert (tmp_path / "a.py").read_text() == "edited = True\n"


@pytest.mark.parametrize("words", [["check"], ["diff"], ["diff", "--color", "always"], ["explain"]])
def test_a_closed_pipe_is_quiet(tmp_path, words):
    reader, writer = os.pipe()
    os.close(reader)
    write(tmp_path, {"a.py": LEGACY})
    done = subprocess.run([*TORCHMEND, *words], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert done.stderr == b""


def test_a_newer_python_is_suggested_only_where_it_could_help(tmp_path):
    added_in = {
        "x.cuda(async=True)": (3, 0),
        "def f(x) => x": (3, 0),
        "print(f'{x}'": (3, 0),
        "try: pass\nexcept* OSError: pass": (3, 11),
        "type Pair = tuple[int, int]": (3, 12),
        "def first[T](x: T): pass": (3, 12),
        "f'{x['a']}'": (3, 12),
        "t'{x}'": (3, 14),
    }
    write(tmp_path, {f"{n}.py": code for n, code in enumerate(added_in)})
    hinted = [line[7] for line in run(tmp_path, "check").err.splitlines() if "or newer" in line]
    assert hinted == [str(n) for n, v in enumerate(added_in.values()) if v > sys.version_info]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("words", [["check"], ["diff"], ["fix", "-"], ["explain"], ["--help"]])
def test_a_full_disk_is_one_line(tmp_path, words):
    write(tmp_path, {"a.py": PLAIN})
    with open("/dev/full", "wb") as full:
        streams = {"input": PLAIN.encode(), "stdout": full, "stderr": subprocess.PIPE}
        done = subprocess.run([*TORCHMEND, *words], cwd=tmp_path, **streams)
    assert (done.returncode, done.stderr) == (2, b"error: stopped: No space left on device\n")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="finds the workers in /proc")
@pytest.mark.parametrize("victim", ["worker", "parent"])
def test_a_killed_process(tmp_path, victim):
    write(tmp_path, {f"{n}.py": PLAIN + PADDING * 5 for n in range(200)})
    command = [*TORCHMEND, "check", "--jobs", "2"]
    parent = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")
    while len(workers := children.read_text().split()) < 2:
        assert parent.poll() is None
    os.kill(int(workers[0]) if victim == "worker" else parent.pid, signal.SIGKILL)
    # The pipes stay open for as long as any worker lives.
    _, err = parent.communicate(timeout=60)
    while any(map(is_running, workers)):
        time.sleep(0.01)
    if victim == "worker":
        assert parent.returncode == 2 and err.count(b"\n") == 1 and b"worker was killed" in err

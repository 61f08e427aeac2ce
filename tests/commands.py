"""Runs the real command line, through pipes or a pseudo-terminal."""

import json
import os
import pty
import re
import select
import subprocess
import sys

TORCHMEND = [sys.executable, "-m", "torchmend"]

LEGACY = """import torch


def clip(model):
    for p in model.parameters():
        p.data.clamp_(-1, 1)
"""
MENDED = LEGACY.replace("p.data.clamp_", "with torch.no_grad():\n            p.clamp_")
PLAIN = "import torch\n\nlayer = torch.nn.Linear(2, 2)\nlayer.bias.data.zero_()\n"
LOADING = """import torch


def load(model, checkpoint):
    for name, p in model.named_parameters():
        p.data = checkpoint[name]
"""


def run(folder, *words, stdin=b"", env=None, **options):
    done = subprocess.run(
        [*TORCHMEND, *map(str, words)],
        cwd=folder,
        input=stdin,
        capture_output=True,
        env={**os.environ, **(env or {})},
        timeout=300,
        **options,
    )
    done.out, done.err = (each.decode(errors="replace") for each in (done.stdout, done.stderr))
    assert "Traceback" not in done.err or words[0] == "trace" or "--verify" in words, done.err
    return done


def findings(folder, *words):
    return json.loads(run(folder, "check", "--format", "json", *words).out)["findings"]


def paths(folder, *words, **options):
    report = json.loads(run(folder, "check", "--format", "json", *words, **options).out)
    return sorted({finding["path"] for finding in report["findings"]})


def git(folder, *words, **options):
    settings = ["user.name=t", "user.email=t@example.org", "protocol.file.allow=always"]
    command = ["git", *(word for each in settings for word in ("-c", each)), *map(str, words)]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, **options).stdout


def repository(folder, files):
    """A git repository in which all that is not ignored is committed."""
    write(folder, files)
    for words in (["init"], ["add", "."], ["commit", "--allow-empty", "-m", "Start"]):
        git(folder, *words)
    return folder


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def plain(text):
    return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", text).replace("\r", "")


def on_terminal(folder, *words, answers=(), columns=100, env=None):
    """Give each answer, or call it, when a prompt waits. Returns the status and the screen."""
    master, slave = pty.openpty()
    environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": str(columns)}
    environment.pop("NO_COLOR", None)
    process = subprocess.Popen(
        [*TORCHMEND, *words],
        cwd=folder,
        stdin=slave,
        stdout=slave,
        stderr=slave,
        env={**environment, **(env or {})},
    )
    os.close(slave)
    screen, pending, answered = b"", list(answers), 0
    while select.select([master], [], [], 60)[0]:
        try:
            chunk = os.read(master, 65536)
        except OSError:
            break
        if not chunk:
            break
        screen += chunk
        if re.search(rb"(\]\? |\]: )$", screen[answered:]):
            assert pending, f"an unexpected prompt: {screen[-200:]}"
            answer, answered = pending.pop(0), len(screen)
            typed = answer(process) if callable(answer) else answer
            if process.poll() is None:
                os.write(master, typed.encode() + b"\n")
    os.close(master)
    assert not pending, screen.decode()
    return process.wait(10), screen.decode()

"""Random training programs: no default rewrite may change what one returns, and one made with
`--unsafe` may only add an error."""

import contextlib
import os
import random

import pytest

from programs import assert_same, call_source
from torchmend_codemods import migrate

PROGRAMS_PER_SEED = int(os.environ.get("PROGRAMS_PER_SEED", "30"))

START = """import torch
from torch import nn


def halve(tensor):
    tensor.data.mul_(0.5)


def clip(module):
    for p in module.parameters():
        p.data = p.data.clamp(-0.3, 0.3)


def score(module, inputs):
    return module(inputs).tanh().sum()


def watch(tensor, kept):
    accumulator = tensor.view_as(tensor).grad_fn.next_functions[0][0]
    accumulator.register_hook(lambda *_: kept.append("accumulated"))
    return accumulator


def main():
    net, head = nn.Linear(3, 3), nn.Linear(3, 3)
    w = torch.randn(3, requires_grad=True)
    v = torch.randn(3, requires_grad=True)
    x = torch.randn(2, 3, requires_grad=True)
    optimizer = torch.optim.SGD([w, v, *net.parameters()], lr=0.1)
    kept, losses, alias = [], [], torch.zeros(3)
    accumulators, snapshot, state = [], torch.ones(3), {"bias": torch.ones(3)}
    first = second = h = torch.zeros((), requires_grad=True)
"""
END = """    tensors = [w, v, x, *net.parameters(), *head.parameters()]
    return tensors, [t.grad for t in tensors], kept, alias, snapshot, state
"""
FORWARD = [
    "{loss} = ({t} * {u}).sum()",
    "{loss} = ({t} * {u}.data).sum()",
    "{loss} = ({t} * alias).sum()",
    "{loss} = {m}(x).pow(2).sum()",
    "{loss} = head(net(x)).sum()",
    "{loss} = score({m}, x * {t})",
    "{loss} = {loss} + {t}.exp().sum()",
    "h = torch.sigmoid({t})",
    "{loss} = (h * {t}).sum()",
    "losses.append(({t} ** 2).sum())",
]
BACKWARD = [
    "{loss}.backward()",
    "{loss}.backward(retain_graph=True)",
    "(first + second).backward()",
    "sum(losses, w.sum()).backward()\nlosses = []",
    "kept.append(torch.autograd.grad({loss} + x.sum(), x, retain_graph=True))",
]
WRITE = [
    "{t}.data.mul_(0.9)",
    "{t}.data += 0.25",
    "{t}.data[0] = 0.5",
    "{t}.data.copy_({u}.data * 2)",
    "{t}.data = {t}.data * 0.5",
    "{t}.data = torch.ones(3)",
    "{t}.data = {u}.data",
    "{t}.data = {u}.data.clone()",
    "{t}.data = alias",
    "{t}.data, {u}.data = {u}.data, {t}.data",
    "{m}.weight.data.clamp_(-0.2, 0.2)",
    "{m}.weight.data = {m}.weight.data + 1",
    "nn.init.ones_({t}.data)",
    "h.data.add_(1)",
    "halve({t})",
    "clip({m})",
    "for p in {m}.parameters():\n    p.data.add_(0.1)",
    "alias.add_(1)",
    "optimizer.step()",
    "with torch.no_grad():\n    {t}.add_(1)",
]
ALIAS = [
    "alias = {t}.data",
    "alias = {t}.detach()",
    "alias = {t}.data.view(-1)",
    "alias = {m}.weight.data[0]",
    "alias = {t}.data.clone()",
    "kept.append({t}.data)",
    "kept.append({t}.data[:2])",
    "kept.append({t}.data.numpy().tolist())",
    "kept.append({m}.state_dict())",
]
ASSIGN = [
    "{t}.data = {t}.data - 0.1 * {u}.data",
    "{t}.data = {t}.data.clamp(-0.5, 0.5)",
    "{t}.data = torch.zeros_like({t})",
    "{t}.data = {t}.data.flip(0)",
    "{t}.data = torch.ones(1).expand(3)",
    "{t}.data = torch.arange(6.0)[::2]",
    "{m}.weight.data = {m}.weight.data.t()",
    "{m}.weight.data = {m}.weight.data.t() * 2",
    "{m}.bias.data = torch.ones(3)",
    "for p, q in zip(net.parameters(), head.parameters()):\n"
    "    q.data = 0.9 * q.data + 0.1 * p.data",
    "if {t}.grad is not None:\n    {t}.data = {t}.data - 0.1 * {t}.grad.data",
    "if {t}.grad is not None:\n    {t}.grad.data = {t}.grad.data * 0.5",
]
SNAPSHOT = [
    "snapshot = {t}.data",
    "snapshot = {t}.detach()",
    "snapshot = {t}.data.clone()",
    "snapshot = torch.from_numpy({t}.detach().numpy())",
    "state = {m}.state_dict()",
    "state = dict(bias={t}.data)",
    "kept.append({t}.grad)",
    "{t}.data = snapshot",
    "{t}.data = state['bias']",
    "snapshot.mul_(2)",
]
MIXED = [
    "{m}.double()",
    "{m}.half()",
    "{m}.float()",
    "alias = alias.double()",
    "snapshot = {t}.data.half()",
    "{t}.data = {t}.data.double()",
    "{t}.data = {t}.data.half().float()",
    "{t}.data = {t}.data + alias",
    "{t}.data = {t}.data * torch.ones(3, dtype=torch.float64)",
    "{t}.data = snapshot.to({t}.dtype)",
    "with torch.autocast('cpu'):\n    {t}.data = ({t}.data[None] @ {m}.weight.data)[0]",
]
HOOK = [
    "accumulators.append(watch({t}, kept))",
    "accumulators.append(watch({m}.weight, kept))",
    "{t}.register_hook(lambda grad: grad * 2)",
    "{t}.register_post_accumulate_grad_hook(lambda _: kept.append('done'))",
]
STATEMENTS = [FORWARD, BACKWARD, WRITE, ALIAS, ASSIGN, SNAPSHOT, MIXED, HOOK]
# How often each kind of statement is drawn.
THEMES = {
    "writes": [3, 2, 3, 1, 0, 0, 0, 0],
    "snapshots": [1, 1, 1, 1, 3, 3, 0, 0],
    "dtypes": [1, 1, 1, 0, 3, 1, 2, 0],
    "hooks": [2, 2, 1, 0, 3, 0, 0, 2],
}
LAST_PASS = [
    "(w.sum() + v.sum() + net.bias.sum() + net.weight.sum() + head.weight.sum()).backward()"
]


def block(draw, weights, size, depth=0):
    lines = []
    for _ in range(size):
        if depth < 2 and draw.random() < 0.12:
            header = draw.choice(["for _ in range(2):", "if len(kept) < 9:", "for i in range(3):"])
            lines += [
                header,
                *(f"    {line}" for line in block(draw, weights, draw.randint(1, 4), depth + 1)),
            ]
            continue
        (kind,) = draw.choices(STATEMENTS, weights)
        t, u = draw.sample(["w", "v", "net.bias"], 2)
        names = {"t": t, "u": u, "m": draw.choice(["net", "head"])}
        lines += (
            draw.choice(kind).format(loss=draw.choice(["first", "second"]), **names).split("\n")
        )
    return lines


def program(lines):
    return START + "".join(f"    {line}\n" for line in lines) + END


def check(source, before):
    """Returns whether a default run rewrote more than the helpers."""
    rewritten, opted = migrate(source).source, migrate(source, unsafe=True).source
    assert_same(before, call_source(rewritten))
    assert migrate(rewritten).source == rewritten, "a second run changes it again"
    if opted != rewritten:
        with contextlib.suppress(RuntimeError):
            assert_same(before, call_source(opted))
    return rewritten.partition("def main")[2] != source.partition("def main")[2]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("theme", THEMES)
def test_rewrites_keep_results(theme, seed):
    draw, compared = random.Random(f"{theme} {seed}"), 0
    for _ in range(PROGRAMS_PER_SEED):
        lines = block(draw, THEMES[theme], draw.randint(3, 9)) + LAST_PASS * (theme == "hooks")
        source = program(lines)
        try:
            before = call_source(source)
        except RuntimeError:
            continue
        try:
            compared += check(source, before)
        except (AssertionError, RuntimeError) as error:
            pytest.fail("\n".join([str(error), *lines]), pytrace=False)
    assert compared > PROGRAMS_PER_SEED // 4

"""Random training programs: no default rewrite may change what one returns."""

import os
import random

import pytest

from programs import assert_same, call_source
from torchmend_codemods import migrate

PROGRAMS_PER_SEED = int(os.environ.get("PROGRAMS_PER_SEED", "60"))

START = """import torch
from torch import nn


def halve(tensor):
    tensor.data.mul_(0.5)


def clip(module):
    for p in module.parameters():
        p.data = p.data.clamp(-0.3, 0.3)


def score(module, inputs):
    return module(inputs).tanh().sum()


def main():
    net, head = nn.Linear(3, 3), nn.Linear(3, 3)
    w = torch.randn(3, requires_grad=True)
    v = torch.randn(3, requires_grad=True)
    x = torch.randn(2, 3, requires_grad=True)
    optimizer = torch.optim.SGD([w, v, *net.parameters()], lr=0.1)
    kept, losses, alias = [], [], torch.zeros(3)
    first = second = h = torch.zeros((), requires_grad=True)
"""
END = """    tensors = [w, v, x, *net.parameters(), *head.parameters()]
    return tensors, [t.grad for t in tensors], kept, alias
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


def block(draw, size, depth=0):
    lines = []
    for _ in range(size):
        if depth < 2 and draw.random() < 0.12:
            header = draw.choice(["for _ in range(2):", "if len(kept) < 9:", "for i in range(3):"])
            lines += [
                header,
                *(f"    {line}" for line in block(draw, draw.randint(1, 4), depth + 1)),
            ]
            continue
        (kind,) = draw.choices([FORWARD, BACKWARD, WRITE, ALIAS], [3, 2, 3, 1])
        t, u = draw.sample(["w", "v", "net.bias"], 2)
        names = {"t": t, "u": u, "m": draw.choice(["net", "head"])}
        lines += (
            draw.choice(kind).format(loss=draw.choice(["first", "second"]), **names).split("\n")
        )
    return lines


@pytest.mark.parametrize("seed", range(8))
def test_default_rewrites_keep_results(seed):
    draw, compared = random.Random(seed), 0
    for _ in range(PROGRAMS_PER_SEED):
        source = START + "".join(f"    {line}\n" for line in block(draw, draw.randint(3, 9))) + END
        try:
            before = call_source(source)
        except RuntimeError:
            continue
        rewritten = migrate(source).source
        try:
            assert_same(before, call_source(rewritten))
            assert migrate(rewritten).source == rewritten
        except (AssertionError, RuntimeError) as error:
            pytest.fail(f"{error}\n{source}\n{rewritten}", pytrace=False)
        compared += rewritten != source
    assert compared > PROGRAMS_PER_SEED // 3

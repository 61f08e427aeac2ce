"""`Variable(x)` loses its `detach()` only where x is provably new."""

import pytest

from torchmend_codemods import migrate

HEAD = """\
import numpy as np
import torch
from torch.autograd import Variable
from torch.utils.data import DataLoader, TensorDataset
from torchvision import datasets, transforms
"""
BATCHES = "for x, y in DataLoader({}):\n    v = Variable(x)"


def keeps_detach(body):
    lines = "".join(f"    {line}\n" for line in body.splitlines())
    mended = migrate(f"{HEAD}def f(q, n):\n{lines}    return v\n").source
    assert "Variable" not in mended
    return ".detach()" in mended


@pytest.mark.parametrize(
    "body",
    [
        "v = Variable(torch.zeros(n, 3).to(q.device))",
        "v = Variable(torch.randn(n) * 0.1 - 1, requires_grad=True)",
        "v = n(Variable(torch.from_numpy(q).float().unsqueeze(0)))",
        "v = Variable(torch.FloatTensor(n, 3).uniform_(-n, n))",
        "v = Variable(torch.FloatTensor([q]))",
        "v = Variable(torch.FloatTensor(np.ones(n)))",
        "v = Variable(torch.LongTensor(q))",
        "v = Variable(torch.exp(q).long())",
        "v = Variable(torch.cat([torch.ones(n), torch.zeros(n)]))",
        "x = torch.ones(n)\nif n:\n    x = x.cuda()\nv = Variable(x)",
        BATCHES.format("TensorDataset(torch.ones(n), torch.ones(n))"),
        BATCHES.format("datasets.MNIST(q, transform=transforms.Compose([transforms.ToTensor()]))"),
        "options = {'num_workers': 1} if n else {}\n"
        "for i, (x, y) in enumerate(DataLoader(datasets.MNIST(q), **options)):\n"
        "    if n:\n        x, y = x.cuda(), y.cuda()\n"
        "    x, v = Variable(x), Variable(y)",
    ],
)
def test_a_new_tensor_needs_no_detach(body):
    assert not keeps_detach(body)


@pytest.mark.parametrize(
    "body",
    [
        "v = Variable(q.long())",
        "v = Variable(q.data)",
        "v = Variable(torch.ones(n) * np.squeeze(q))",
        "v = Variable(torch.ones(n) * q)",
        "v = Variable(torch.FloatTensor(q))",
        "v = Variable(torch.ones(n, **q))",
        "v = Variable(torch.ones(n).copy_(q))",
        "v = Variable(torch.ones(6).view(2, 3), requires_grad=True)",
        "v = Variable(torch.from_numpy(q).float().unsqueeze(0))",
        "x = torch.ones(n)\nq(x)\nv = Variable(x * 2)",
        "x = torch.ones(n)\nx[0] = q\nv = Variable(x)",
        "x = torch.ones(n)\nx.add_(q)\nv = Variable(x)",
        "x = torch.ones(n)\nv = Variable(x)\nx.unsqueeze_(0)",
        "x = torch.ones(n)\nv = Variable(x)\nq.later = lambda: x.t_()",
        "x = [torch.ones(n)]\nx.append(q)\nv = Variable(torch.cat(x))",
        "for _ in q:\n    x = torch.ones(n)\n    for _ in q:\n        v = Variable(x)",
        BATCHES.format("q"),
        BATCHES.format("TensorDataset(q, torch.ones(n))"),
        BATCHES.format("datasets.MNIST('data'), collate_fn=q"),
        BATCHES.format("datasets.MNIST('data'), **q"),
        BATCHES.format("datasets.MNIST('data', transform=transforms.Compose([q]))"),
        "o = {}\no['collate_fn'] = q\n" + BATCHES.format("datasets.MNIST('data'), **o"),
    ],
)
def test_anything_else_is_detached(body):
    assert keeps_detach(body)

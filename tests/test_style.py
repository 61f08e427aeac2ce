"""The result reads as if the maintainer had written it."""

from inspect import cleandoc

import pytest

from torchmend_codemods import migrate


def mend(source, **options):
    return migrate(cleandoc(source) + "\n", **options).source.rstrip("\n")


def body(lines, **options):
    """Rewrite lines in a function that has a layer `m`, and return them."""
    indented = "".join(f"    {line}\n" if line else "\n" for line in cleandoc(lines).split("\n"))
    source = f"import torch\nfrom torch import nn\ndef f(m: nn.Linear, other):\n{indented}"
    result = migrate(source, **options).source
    assert migrate(result, **options).source == result
    return cleandoc("\n" + result.split("other):\n")[1])


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("return m.weight.data.detach()", "return m.weight.detach()"),
        ("return m.weight.detach().data", "return m.weight.detach()"),
        ("return m.weight.data.clone().detach()", "return m.weight.clone().detach()"),
        ("return m.weight.data.new(2).zero_()", "return m.weight.new(2).zero_()"),
        ("return torch.zeros_like(m.weight.data)", "return torch.zeros_like(m.weight)"),
        ("return torch.empty(2).data", "return torch.empty(2).detach()"),
        (
            "return f'{m.bias.data} é {m.bias.data.shape}'",
            "return f'{m.bias.detach()} é {m.bias.shape}'",
        ),
        ("return lambda: m.bias.data.zero_()", "return lambda: m.bias.detach().zero_()"),
        (
            "return torch.autograd.Variable(m.bias.data, requires_grad=True)",
            "return m.bias.detach().requires_grad_()",
        ),
        (
            "torch.distributed.broadcast(m.bias.data, 0)",
            "torch.distributed.broadcast(m.bias.detach(), 0)",
        ),
        ("torch.mul(other, 2, out=m.bias.data)", "torch.mul(other, 2, out=m.bias.detach())"),
        (
            "torch.neg(m.bias.data, out=m.bias.data)",
            "with torch.no_grad():\n    torch.neg(m.bias, out=m.bias)",
        ),
        ("m.bias.data.copy_(other())", "m.bias.detach().copy_(other())"),
        ("m.bias.data[0] = (y := other * 2)", "m.bias.detach()[0] = (y := other * 2)"),
        ("m.bias.data += other()", "m.bias.detach().add_(other())"),
        ("m.bias.data //= 2", "with torch.no_grad():\n    m.bias.floor_divide_(2)"),
        ("m.bias.data = (m.bias.data * 2)", "with torch.no_grad():\n    m.bias.copy_(m.bias * 2)"),
        (
            "m.bias.data: int = m.bias.data * 2",
            "with torch.no_grad():\n    m.bias.copy_(m.bias * 2)",
        ),
        ("m.bias.data @= other", "m.bias.data @= other"),
        ("m.weight[0].data = other", "m.weight[0].data = other"),
        (
            "m.bias.data = (  # Twice.\n    m.bias.data * 2\n)",
            "with torch.no_grad():\n    m.bias.copy_(  # Twice.\n        m.bias * 2\n    )",
        ),
        (
            "m.bias.data.add_(1,\n                 alpha=2)",
            "with torch.no_grad():\n    m.bias.add_(1,\n                alpha=2)",
        ),
        (
            "return m.bias.data.add(1,\n                       alpha=2)",
            "return m.bias.detach().add(1,\n                           alpha=2)",
        ),
        (
            "m.bias.data.fill_(len('''a\nb'''))",
            "with torch.no_grad():\n    m.bias.fill_(len('''a\nb'''))",
        ),
        (
            "with torch.no_grad():\n    other += 1\nm.bias.data.zero_()",
            "with torch.no_grad():\n    other += 1\n    m.bias.zero_()",
        ),
        (
            "m.bias.data.zero_()\nwith torch.no_grad():\n    other += 1",
            "with torch.no_grad():\n    m.bias.zero_()\n    other += 1",
        ),
        (
            "m.weight.data.zero_()\nif m.bias is not None:\n    m.bias.data.zero_()\nprint(m)",
            "with torch.no_grad():\n    m.weight.zero_()\n    if m.bias is not None:\n"
            "        m.bias.zero_()\nprint(m)",
        ),
        (
            "m.weight.data.zero_()\nprint(m)\nm.bias.data.zero_()",
            "with torch.no_grad():\n    m.weight.zero_()\nprint(m)\n"
            "with torch.no_grad():\n    m.bias.zero_()",
        ),
        ("m.bias.data = m.bias.data + other", "m.bias.data = m.bias.data + other"),
    ],
)
def test_statement(before, after):
    assert body("\n" + before) == after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "m.weight.data, m.bias.data = m.bias.data, m.weight.data",
            "new_weight, new_bias = m.bias.detach(), m.weight.detach()\n"
            "with torch.inference_mode():\n    m.weight.set_(new_weight)\n"
            "    m.bias.set_(new_bias)",
        ),
        (
            "m.bias.data = other(m)  # Why.",
            "new_bias = other(m)  # Why.\nwith torch.inference_mode():\n    m.bias.set_(new_bias)",
        ),
        (
            "if other: kept = m.bias.data = other; print(kept)",
            "if other:\n    kept = other\n    with torch.inference_mode():\n"
            "        m.bias.set_(other)\n    print(kept)",
        ),
    ],
)
def test_unsafe_statement(before, after):
    assert body("\n" + before, unsafe=True) == after


def test_a_flat_buffer_view_never_becomes_a_copy():
    assert "set_(other[:2])" in body("m.bias.data = other[:2]", unsafe=True, assign="copy")


@pytest.mark.parametrize(
    ("imports", "expected"),
    [
        ("import torch as th", "with th.no_grad():"),
        ("import torch.nn", "import torch.nn\ndef f(m):\n    with torch.no_grad():"),
        ("from torch import nn", "import torch\nfrom torch import nn\n"),
        (
            "try:\n    from torch import nn\nexcept ImportError:\n    nn = None",
            "try:\n    import torch\n    from torch import nn\n",
        ),
        ("if TYPE_CHECKING:\n    import torch", "def f(m):\n    import torch\n\n    with torch."),
        ("from torch import nn\ntorch = 'a lamp'", "import torch as th\nfrom torch import nn\n"),
    ],
)
def test_how_torch_is_named(imports, expected):
    assert expected in migrate(f"{imports}\ndef f(m):\n    m.weight.data.zero_()\n").source


def test_async_code_and_module_level():
    before = """
    import torch
    w = torch.ones(2, requires_grad=True)
    w.data -= 1
    async def pull(source):
        w.data -= 1
        w.data.copy_(await source)
    """
    after = """
    import torch
    w = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        w -= 1
    async def pull(source):
        with torch.no_grad():
            w.sub_(1)
        w.detach().copy_(await source)
    """
    assert mend(before) == cleandoc(after)


def test_a_step_gets_a_block_and_its_closure_keeps_autograd():
    before = """
    import torch
    class Descent(torch.optim.Optimizer):
        def step(self, closure):
            loss = closure()
            for p in self.param_groups[0]["params"]:
                self.hook(p)
                p.data.sub_(p.grad.data)
            return loss
    """
    block = "with torch.no_grad():\n                    p.sub_(p.grad)"
    assert mend(before) == cleandoc(before.replace("p.data.sub_(p.grad.data)", block))


def test_loop_and_data_fixes_compose_and_comments_stay():
    before = """
    import torch
    def f(m, n):
        out = torch.zeros(n, 2)  # One row a step.
        for t in range(n):
            # Draw.
            out[t] = torch.rand(2, requires_grad=True)  # Store.
            m.weight.data.mul_(0.5)
            # Done.
        return out, out.data
    """
    after = """
    import torch
    def f(m, n):
        out = []  # One row a step.
        for t in range(n):
            # Draw.
            out.append(torch.rand(2, requires_grad=True))  # Store.
            with torch.no_grad():
                m.weight.mul_(0.5)
            # Done.
        out = torch.stack(out) if out else torch.zeros(n, 2)
        return out, out.detach()
    """
    assert mend(before) == cleandoc(after)


@pytest.mark.parametrize(
    ("allocation", "write", "says"),
    [
        ("torch.zeros(n, 2)", "out[t] = other[t] * x[t]", "quadratic"),
        ("torch.zeros(n, 2)", "out[2 * t : 2 * t + 2] = other", "covers `out` in order"),
        ("torch.zeros(n, 2)", "out[t] = out.sum() * other", "before it is full"),
        ("torch.zeros(n, 2)", "try: out[t] = other\n        except KeyError: pass", "quadratic"),
        ("torch.zeros(n, 2)", "out.data[t] = other(x)", "likely a bug"),
        ("torch.zeros(n, dtype=torch.long)", "out[t] = other", None),
        ("torch.zeros(n)", "out[t] = x.item()", None),
        ("torch.zeros(n, 9)", "out[t, : len(other)] = other", None),
        ("torch.zeros(n, 2)", "with torch.no_grad(): out[t] = other", None),
    ],
)
def test_what_a_loop_finding_says(allocation, write, says):
    header = "import torch\ndef f(x: torch.Tensor, n, other):\n"
    source = (
        f"{header}    out = {allocation}\n    for t in range(n):\n        {write}\n    return out\n"
    )
    messages = [finding.message for finding in migrate(source).findings]
    assert [says in message for message in messages] == ([True] if says else [])

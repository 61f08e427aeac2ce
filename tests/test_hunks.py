"""The commonest updates become `copy_`, and hunks are what a maintainer would merge."""

from textwrap import dedent

import pytest

from commands import write
from programs import assert_same, call_source
from torchmend_codemods import migrate

START = "import copy\nimport torch\nfrom torch import nn\n"


def mend(code, **options):
    return migrate(START + dedent(code), **options).source.removeprefix(START)


def lines_of(text):
    return [line.strip() for line in text.splitlines()]


UPDATES = {
    "momentum encoder": (
        """
        class MoCo(nn.Module):
            def __init__(self, encoder, m=0.99):
                super().__init__()
                self.m, self.encoder_q, self.encoder_k = m, encoder(3, 2), encoder(3, 2)
                for k in self.encoder_k.parameters():
                    k.requires_grad = False

            @torch.no_grad()
            def update_key_encoder(self):
                for q, k in zip(self.encoder_q.parameters(), self.encoder_k.parameters()):
                    k.data = k.data * self.m + q.data * (1.0 - self.m)

            def forward(self, one, other):
                query = self.encoder_q(one)
                with torch.no_grad():
                    self.update_key_encoder()
                    key = self.encoder_k(other)
                return (query * key).sum()

        def main():
            model = MoCo(nn.Linear)
            for _ in range(2):
                model(torch.randn(4, 3), torch.randn(4, 3)).backward()
            return list(model.parameters())
        """,
        "k.copy_(k * self.m + q * (1.0 - self.m))",
    ),
    "soft update": (
        """
        def soft_update(target, source, tau):
            for t, s in zip(target.parameters(), source.parameters()):
                t.data = (1 - tau) * t.data + tau * s.data

        def main():
            critic = nn.Linear(3, 1)
            target = copy.deepcopy(critic)
            optimizer = torch.optim.SGD(critic.parameters(), lr=0.1)
            critic(torch.randn(4, 3)).sum().backward()
            optimizer.step()
            soft_update(target, critic, 0.1)
            return list(target.parameters())
        """,
        "t.copy_((1 - tau) * t + tau * s)",
    ),
    "projected attack step": (
        """
        def attack(model, x, eps=0.1, alpha=0.05):
            delta = torch.zeros_like(x, requires_grad=True)
            for _ in range(3):
                model(x + delta).pow(2).sum().backward()
                delta.data = (delta.data + alpha * delta.grad.data.sign()).clamp(-eps, eps)
                delta.grad.zero_()
            return delta.detach()

        def main():
            return attack(nn.Linear(3, 2), torch.randn(4, 3))
        """,
        "delta.copy_((delta + alpha * delta.grad.sign()).clamp(-eps, eps))",
    ),
    "weight clipping": (
        """
        def main():
            critic = nn.Linear(3, 1)
            optimizer = torch.optim.RMSprop(critic.parameters())
            for _ in range(2):
                critic(torch.randn(4, 3)).mean().backward()
                optimizer.step()
                for p in critic.parameters():
                    p.data = torch.clamp(p.data, -0.01, 0.01)
            return list(critic.parameters())
        """,
        "p.copy_(torch.clamp(p, -0.01, 0.01))",
    ),
    "descent by hand": (
        """
        def descend(model, lr):
            for p in model.parameters():
                p.data = p.data - lr * p.grad.data

        def main():
            model = nn.Linear(3, 1)
            for _ in range(2):
                model.zero_grad()
                model(torch.randn(4, 3)).pow(2).mean().backward()
                descend(model, 0.1)
            return list(model.parameters())
        """,
        "p.copy_(p - lr * p.grad)",
    ),
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_value_update_becomes_a_copy(name):
    code, expected = UPDATES[name]
    mended = mend(code)
    assert expected in lines_of(mended)
    assert "with torch.no_grad():" in mended and "inference_mode" not in mended
    assert_same(call_source(START + dedent(code)), call_source(START + mended))


def test_a_plain_name_needs_no_temporary_and_neighbours_share_a_block():
    code = """
    def load(a: nn.Linear, b: nn.Linear, lora_A, lora_B):
        a.weight.data = lora_A
        b.weight.data = lora_B
    """
    assert lines_of(mend(code, unsafe=True))[2:] == [
        "with torch.inference_mode():",
        "a.weight.set_(lora_A)",
        "b.weight.set_(lora_B)",
    ]


def test_a_temporary_does_not_repeat_its_prefix():
    mended = mend(
        "def load(new_param: nn.Parameter, read):\n    new_param.data = read()\n", unsafe=True
    )
    assert "new_param.set_(" in mended and "new_new" not in mended


@pytest.mark.parametrize(
    "delta",
    ["delta", "self.get_delta_weight(name)", "self.up[name].weight @ self.down[name].weight"],
)
def test_a_write_gets_a_block_where_one_serves(delta):
    mended = mend(f"""
    class Adapter(nn.Module):
        def get_delta_weight(self, name):
            return self.up[name].weight @ self.down[name].weight

        def merge(self, base: nn.Linear, name, delta):
            base.weight.data += {delta}
    """)
    assert lines_of(mended)[-2:] == ["with torch.no_grad():", f"base.weight.add_({delta})"]


@pytest.mark.parametrize("target", ["m.weight", "m.weight[0]", "m.layers[name].weight"])
def test_an_initialiser_takes_the_tensor_itself(target):
    mended = mend(f"def reset(m, name):\n    nn.init.zeros_({target}.data)\n")
    assert lines_of(mended)[1:] == [f"nn.init.zeros_({target})"]


@pytest.mark.parametrize(
    ("write", "flags", "has_block"),
    [("zero_()", "", False), ("zero_()", "create_graph=True", True), ("mul_(2)", "", True)],
)
def test_only_clearing_a_plain_gradient_needs_no_block(write, flags, has_block):
    mended = mend(f"""
    def clear(model):
        for p in model.parameters():
            p.grad.data.{write}

    def differentiate(loss):
        loss.backward({flags})
    """)
    assert f"p.grad.{write}" in mended
    assert ("no_grad" in mended) == has_block


@pytest.mark.parametrize(
    "line", ["p.data = p.data * 0.5", "p.data.add_(p.grad.data, alpha=-1)", "print(p.data.norm())"]
)
def test_sibling_files_get_the_same_rewrite(tmp_path, line):
    text = f"{START}def update(model):\n    for p in model.parameters():\n        {line}\n"
    main = f"{START}from methods.used import update\nupdate(nn.Linear(2, 2))\n"
    files = {"methods/used.py": text, "methods/unused.py": text}
    write(tmp_path, {**files, "main.py": main, "pyproject.toml": ""})
    used, unused = (migrate(text, path=tmp_path / path).source for path in files)
    assert used == unused != text


@pytest.mark.parametrize(
    "use", ["def f():\n    return {}\n", "x = {}\n"], ids=["function", "script"]
)
def test_an_import_goes_with_its_last_use(use):
    imports = "import torch\nfrom torch.autograd import Variable\n\n"
    mended = migrate(imports + use.format("Variable(torch.ones(1))")).source
    assert mended == "import torch\n\n" + use.format("torch.ones(1)")


@pytest.mark.parametrize("unsafe", [False, True])
@pytest.mark.parametrize("c", ["x.mean()", "criterion(x)", "x"])
def test_an_index_into_a_possible_scalar_is_never_hidden(c, unsafe):
    code = f"def report(x: torch.Tensor, criterion):\n    c = {c}\n    return c.exp().data[0]\n"
    mended = mend(code, unsafe=unsafe)
    assert "c.exp().item()" in mended or (mended == code and migrate(START + code).findings)


def test_unwrapping_leaves_no_assignment_of_a_name_to_itself():
    mended = mend("""
    from torch.autograd import Variable
    from torchvision.datasets import MNIST

    def train(net):
        for inputs, labels in torch.utils.data.DataLoader(MNIST("data")):
            inputs, labels = Variable(inputs), Variable(labels)
            nn.functional.cross_entropy(net(inputs), labels).backward()
    """)
    assert "Variable" not in mended
    assert "inputs, labels = inputs, labels" not in mended


def test_a_script_has_its_volatile_reported():
    script = "from torch.autograd import Variable\nx = Variable(torch.ones(2), volatile=True)\n"
    assert ["volatile" in each.message for each in migrate(START + script).findings] == [True]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("x, y = Variable(x), Variable(y)", []),
        ("x, y = Variable(x, requires_grad=False), Variable(y)", []),
        ("x, y = Variable(x), Variable(y.long())", ["y = y.long()"]),
        ("x, y, n = Variable(x), Variable(y.long()), 1", ["y, n = y.long(), 1"]),
        ("x, y = Variable(x, requires_grad=True), Variable(y)", ["x = x.requires_grad_()"]),
        ("x, y = Variable(y), Variable(x)", ["x, y = y, x"]),
        ("x, y = Variable(x, volatile=True), Variable(y)", ["with torch.no_grad():"]),
    ],
)
def test_unwrapping_drops_each_pair_that_does_nothing(line, expected):
    code = f"""
    from torch.autograd import Variable
    from torchvision.datasets import MNIST
    def evaluate(net):
        for x, y in torch.utils.data.DataLoader(MNIST("data")):
            {line}
            print(net(x) - y)
    """
    lines = lines_of(mend(code, unsafe=True))
    assert lines[-len(expected) - 2].startswith("for ")
    assert lines[-len(expected) - 1 : -1] == expected


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Variable(m.bias.data).detach()", "m.bias.detach()"),
        ("Variable(m.bias).detach()", "m.bias.detach()"),
        ("m.bias.data is not None", "m.bias is not None"),
        ("isinstance(m.bias.data, torch.cuda.FloatTensor)", None),
        ("torch.is_tensor(m.bias.data)", None),
        ("isinstance(m.bias.data, nn.Parameter)", "isinstance(m.bias.detach(), nn.Parameter)"),
        ("m.bias.data is m.weight", "m.bias.detach() is m.weight"),
    ],
)
def test_no_detach_is_pointless(before, after):
    mended = mend(f"from torch.autograd import Variable\ndef f(m):\n    return {before}\n")
    assert lines_of(mended)[-1] == f"return {after or before.replace('.data', '')}"


@pytest.mark.parametrize(
    "use", ["[:, :2].requires_grad = False", ".t()[0].requires_grad_(False)", "[0].grad = None"]
)
def test_state_that_is_set_on_a_view_of_data_is_manual(use):
    code = f"{START}def freeze(m):\n    m.weight.data{use}\n"
    done = migrate(code, unsafe=True)
    assert done.source == code
    assert [finding.rule for finding in done.findings] == ["data-autograd-state"]


@pytest.mark.parametrize("flag", ["", ", requires_grad=True", ", requires_grad=False"])
def test_a_parameter_is_not_wrapped_twice(flag):
    code = f"""
    def build(kernel: torch.Tensor):
        layer = nn.Linear(2, 2)
        layer.weight.data = nn.Parameter(kernel.clone(){flag})
        return layer

    def main():
        weight = build(torch.ones(2, 2, dtype=torch.float64)).weight
        return weight, weight.requires_grad
    """
    mended = mend(code)
    assert ".data" not in mended and mended.count("Parameter") == 1
    assert_same(call_source(START + dedent(code)), call_source(START + mended))


@pytest.mark.parametrize(
    ("write", "more", "has_block"),
    [
        ("self.base.weight.data -= delta", "", True),
        # These compile today, and a compiled block can give a wrong gradient.
        ("self.base.weight.data.sub_(delta)", "", False),
        ("self.base.weight.data -= delta", "torch._dynamo.config.suppress_errors = True", False),
        ("self.base.weight.data -= delta", "run = lambda m, x: torch.jit.trace(m, x)", False),
    ],
)
def test_a_merge_that_a_forward_pass_calls_gets_a_block(write, more, has_block):
    code = f"""
    class Adapter(nn.Module):
        def __init__(self):
            super().__init__()
            self.base, self.update = nn.Linear(2, 2), nn.Linear(2, 2)

        def unmerge(self):
            delta = self.update.weight * 2
            {write}

        def forward(self, x):
            self.unmerge()
            return self.base(x)

    def main():
        model = Adapter()
        model(torch.ones(2)).pow(2).sum().backward()
        return [(p, p.grad) for p in model.parameters()]
    {more}
    """
    mended = mend(code, unsafe=True)
    assert ".data" not in mended and ("no_grad" in mended) == has_block
    if has_block:
        assert_same(call_source(START + dedent(code)), call_source(START + mended))


@pytest.mark.parametrize("imports", ["", "from .base import Layer\n", "from torch import nn\n"])
def test_a_missing_import_of_torch_goes_to_the_top(imports):
    code = f"{imports}class Mlp:\n    def reset(self):\n        self.fc.weight.data.zero_()\n"
    assert migrate(code).source.startswith("import torch\n")


@pytest.mark.parametrize(
    ("target", "name"),
    [("params_list[i]", "new_param"), ("m.biases[i]", "new_bias"), ("m.bias", "new_bias")],
)
def test_a_temporary_is_named_for_one_tensor(target, name):
    code = f"def load(m, params_list, i, read):\n    {target}.data = read()\n"
    assert f"{name} = read()" in lines_of(mend(code, unsafe=True))


def test_a_loss_that_an_option_scales_is_a_scalar():
    code = """
    def report(x, y, args):
        loss = nn.functional.mse_loss(x, y) + args.kl_weight * x.sum()
        loss /= args.batch_size * 784
        return loss.data[0]
    """
    assert lines_of(mend(code))[-1] == "return loss.item()"


def test_an_index_into_a_sum_of_scalars_is_repaired():
    code = """
    def main():
        total = 0
        for x in torch.ones(3, 2):
            total += len(x) * nn.functional.mse_loss(x, x * 3).data
        return total[0] / 3
    """
    assert "return total.item() / 3" in mend(code)
    assert call_source(START + mend(code)) == call_source("def main():\n    return 8.0\n")


def test_an_index_into_a_sum_of_possible_scalars_stays_reported():
    code = """
    def evaluate(losses):
        total_loss = 0
        for loss in losses:
            total_loss += loss.data
        return total_loss[0]
    """
    assert mend(code) == dedent(code)
    assert "return total_loss.item()" in mend(code, unsafe=True)


def test_a_call_of_data_is_no_site():
    assert not migrate(f"{START}def convert(param):\n    return param.data().asnumpy()\n").findings


def mend_and_compare(code):
    after = mend(code)
    assert_same(call_source(START + dedent(code)), call_source(START + after))
    return after


ABOVE_A_LOOP = {
    "comments stay with the loop": (
        "# Two rows only.\n    # noqa: B007",
        "steps = []\n    # Two rows only.\n    # noqa: B007",
    ),
    "a comment that stands apart": ("# Rows.\n", "# Rows.\n\n    steps = []"),
    "a comment beside a statement": ("w = w * 2  # Twice.", "w = w * 2  # Twice.\n    steps = []"),
    "a string that ends like a comment": (
        'text = """\n    # Rows."""',
        'text = """\n    # Rows."""\n    steps = []',
    ),
}


@pytest.mark.parametrize(("before", "after"), ABOVE_A_LOOP.values(), ids=ABOVE_A_LOOP)
def test_a_list_beside_its_placeholder_starts_at_the_loop(before, after):
    code = f"""
def main():
    w = torch.ones(3, requires_grad=True)
    out = torch.zeros(4, 3)
    {before}
    for t in range(2):
        out[t] = w * t
    return out
"""
    assert f"out = torch.zeros(4, 3)\n    {after}\n    for t" in mend_and_compare(code)


OPENINGS = {
    "neighbours": ("out = torch.zeros(4, 3)\n    out[0] = w", "out = [w]"),
    "a comment on the write": (
        "out = torch.zeros(4, 3)\n    out[0] = w  # First.",
        "out = [w]  # First.",
    ),
    "a comment on the allocation": (
        "out = torch.zeros(4, 3)  # Rows.\n    out[0] = w",
        "out = []  # Rows.\n    out.append(w)",
    ),
    "a comment between": (
        "out = torch.zeros(4, 3)\n    # First.\n    out[0] = w",
        "out = []\n    # First.\n    out.append(w)",
    ),
    "a statement between": (
        "out = torch.zeros(4, 3)\n    w = w * 2\n    out[0] = w",
        "out = []\n    w = w * 2\n    out.append(w)",
    ),
    "a semicolon before": (
        "w = w * 2; out = torch.zeros(4, 3)\n    out[0] = w",
        "w = w * 2\n    out = [w]",
    ),
    "a semicolon between": ("out = torch.zeros(4, 3); out[0] = w", "out = [w]"),
    "a tuple": (
        "w, out = w * 2, torch.zeros(4, 3)\n    out[0] = w",
        "w, out = w * 2, []\n    out.append(w)",
    ),
    "two targets": (
        "out = torch.zeros(4, 3)\n    out[0] = first = w",
        "out = []\n    out_step = first = w\n    out.append(out_step)",
    ),
}


@pytest.mark.parametrize(("before", "after"), OPENINGS.values(), ids=OPENINGS)
def test_a_list_opens_with_its_first_item_only_if_nothing_is_lost(before, after):
    code = f"""
def main():
    w = torch.ones(3, requires_grad=True)
    {before}
    for t in range(1, 4):
        out[t] = w * t
    return out
"""
    assert f"True)\n    {after}\n    for t" in mend_and_compare(code)


def test_a_placeholder_that_stays_does_not_open_with_an_item():
    code = """
    def main():
        w = torch.ones(3, requires_grad=True)
        out = torch.zeros(4, 3)
        out[3] = w
        for t in reversed(range(2)):
            out[t] = w * t
        return out
    """
    assert "rows = list(out.unbind())" in lines_of(mend_and_compare(code))


def test_a_list_that_saves_a_size_does_not_open_with_an_item():
    code = """
    def fill(w, n):
        out = torch.zeros(4, n)
        out[0] = w
        for t in range(1, 4):
            n = n + 1
            out[t] = w * t
        return out

    def main():
        return fill(torch.ones(1, requires_grad=True), 3)
    """
    assert "out = []\n    out_shape = (n,)\n" in mend_and_compare(code)

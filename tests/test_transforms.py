"""Each kind of edit, on code as people write it."""

import random
import subprocess
import sys

import pytest

from edited import Program, mended
from torchmend_codemods import SourceError
from torchmend_codemods.edits import KeepValue, Read, ToCall

W = "with torch.no_grad():"
HEAD = "import torch\n"

STATEMENTS = [
    ("y = a.data + (b + c).data", "y = a.detach() + (b + c).detach()"),
    ("y = f'é{a.data} {b.data!r:>{c.data}}'", "y = f'é{a.detach()} {b.detach()!r:>{c.detach()}}'"),
    ("y = f'{a.data = } {b.data=:3}'", "y = f'a.data = {a.detach()!r} b.data={b.detach():3}'"),
    ("a.data = b.data * 2  # Why.", f"{W}\n    a.set_(b.detach() * 2)  # Why."),
    ("a.data: int = 1, 2", f"{W}\n    a.set_((1, 2))"),
    ("a.data = (  # Why.\n    b\n)", f"{W}\n    a.set_(  # Why.\n        b\n    )"),
    ("a.data = \\\n    b + \\\n    c", f"{W}\n    a.set_(b + \\\n        c)"),
    (
        "a.data.zero_()\n\n# Why.\nb.data += 1\nprint()\nc.data.zero_()",
        f"{W}\n    a.zero_()\n\n    # Why.\n    b += 1\nprint()\n{W}\n    c.zero_()",
    ),
    ("a.data.f('''x\n  y''')", f"{W}\n    a.f('''x\n  y''')"),
    ("a.data.f(1,\n         2)", f"{W}\n    a.f(1,\n        2)"),
    (
        "a.data = f(1,\n           g(\n               2))",
        f"{W}\n    a.set_(f(1,\n             g(\n                 2)))",
    ),
    (
        "if a.data.f(1,\n            2):\n    pass",
        "if a.detach().f(1,\n                2):\n    pass",
    ),
    ("(a  # Why.\n .data\n .f())", f"{W}\n    # Why.\n    (a\n     .f())"),
    ("if c: a.data.f()  # Why.", f"if c:\n    {W}\n        a.f()  # Why."),
    ("x = 1; a.data.f(); y = b.data;", f"x = 1\n{W}\n    a.f()\ny = b.detach()"),
    (
        "try: pass\nexcept E : a.data.f(); g()",
        f"try: pass\nexcept E :\n    {W}\n        a.f()\n    g()",
    ),
    (
        "a.data.f()\nif c:\n    b.data.f()\n    # Done.\ng()",
        f"{W}\n    a.f()\n    if c:\n        b.f()\n        # Done.\ng()",
    ),
    (
        "if c:\n    a.data.f()\nelif d:\n    b.data.f()",
        f"{W}\n    if c:\n        a.f()\n    elif d:\n        b.f()",
    ),
    (
        "if c:\n    g()\nelif d:\n    a.data.f()\nelse:\n    b.data.f()",
        f"if c:\n    g()\nelif d:\n    {W}\n        a.f()\nelse:\n    {W}\n        b.f()",
    ),
    (f"{W}\n  g()\n  # In.\n\n# Why.\na.data.f()", f"{W}\n  g()\n  # In.\n\n  # Why.\n  a.f()"),
    (f"a.data.f()\n# Why.\n{W}  # Own.\n    g()", f"{W}  # Own.\n    a.f()\n    # Why.\n    g()"),
    (f"{W}\n    g()\na.data.f()\n{W}\n    h()", f"{W}\n    g()\n    a.f()\n    h()"),
    (f"{W} g()\na.data.f()", f"{W} g()\n{W}\n    a.f()"),
    (
        "with torch.enable_grad():\n    g()\na.data.f()",
        f"with torch.enable_grad():\n    g()\n{W}\n    a.f()",
    ),
]
VALUES_FIRST = [
    (
        "m.weight.data = f()  # Why.",
        f"new_weight = f()  # Why.\n{W}\n    m.weight.set_(new_weight)",
    ),
    ("a.data = y\nb.data = z", f"{W}\n    a.set_(y)\n    b.set_(z)"),
    ("a.data = b.data = y", f"{W}\n    a.set_(y)\n    b.set_(y)"),
    ("a.data, b.data = y, z", f"{W}\n    a.set_(y)\n    b.set_(z)"),
    ("k = a.data = y", f"k = y\n{W}\n    a.set_(y)"),
    ("new_p.data = f()", f"new_value = f()\n{W}\n    new_p.set_(new_value)"),
    (
        "a.data = f()\na.data = g()\nb.data.f()",
        f"new_a = f()\n{W}\n    a.set_(new_a)\nnew_a = g()\n{W}\n    a.set_(new_a)\n    b.f()",
    ),
    (
        "k, (a.w.data, b[0].w.data) = f()",
        f"k, (new_w, new_value) = f()\n{W}\n    a.w.set_(new_w)\n    b[0].w.set_(new_value)",
    ),
    ("a.data, a = f()", f"new_a, new_value = f()\n{W}\n    a.set_(new_a)\n    a = new_value"),
    ("if c: a.data = f(); g()", f"if c:\n    new_a = f()\n    {W}\n        a.set_(new_a)\n    g()"),
]


def in_method(code):
    lines = code.replace("\n", "\n        ").replace("\n        \n", "\n\n")
    return f"class A:\n    def f():\n        {lines}".replace("x\n          y", "x\n  y")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("nest", [str, in_method])
@pytest.mark.parametrize(("before", "after"), STATEMENTS + VALUES_FIRST)
def test_statements(before, after, nest, newline):
    value_first = (before, after) in VALUES_FIRST
    for end in ("", "\n\f\nz = 1 \n"):
        old, new = ((HEAD + nest(code) + end).replace("\n", newline) for code in (before, after))
        assert mended(old, value_first=value_first) == new


def test_tabs_and_form_feeds():
    before = "def f():\n\ta.data.f(\n\t\t1)\n\f\n\tif c: b.data.f()\n"
    after = f"def f():\n\t{W}\n\t\ta.f(\n\t\t\t1)\n\f\n\t\tif c:\n\t\t\tb.f()\n"
    assert mended(HEAD + before) == HEAD + after


def test_a_block_takes_in_only_the_headers_that_it_may():
    before = "a.data.f()\nif c():\n    b.data.f()\n"
    after = f"{W}\n    a.f()\nif c():\n    {W}\n        b.f()\n"
    assert mended(HEAD + before, hoists=False) == HEAD + after


def test_modes_stay_apart():
    program = Program(HEAD + "@staticmethod\ndef f(x=a.data):  # Why.\n    g()\n    h()\n")
    g, h = program.tree.body[1].body
    edits = [program.guard(g, "enable_grad"), program.guard(h, "inference_mode")]
    assert program.apply([*edits, *program.sites()]) == (
        f"{HEAD}@staticmethod\ndef f(x=a.detach()):  # Why.\n"
        "    with torch.enable_grad():\n        g()\n"
        "    with torch.inference_mode():\n        h()\n"
    )


def test_kept_values_and_detached_calls():
    program = Program("a.data = (a.data.zero_()); b.data += 1\n")
    first, second = map(program.span, program.tree.body)
    read = Read(program.span(program.tree.body[0].value.func.value), detach=False)
    edits = [KeepValue(first), read, ToCall(second, "add_", detach=True)]
    assert program.apply(edits) == "a.zero_(); b.detach().add_(1)\n"


@pytest.mark.parametrize(
    ("before", "template", "after"),
    [
        ("Variable(a + b)", "{0}.detach()", "(a + b).detach()"),
        ("2 * Variable(a + b)", "{0}", "2 * (a + b)"),
        ("2 + Variable(a * b)", "{0}", "2 + a * b"),
        ("a - Variable(b - c)", "{0}", "a - (b - c)"),
        ("Variable(-a) ** 2", "{0}", "(-a) ** 2"),
        ("2 * (Variable(a + b))", "{0}", "2 * (a + b)"),
        ("f(Variable(a if b else c))", "{0}", "f(a if b else c)"),
        ("Variable(Variable(a.data))", "{0}.g()", "a.detach().g().g()"),
        ("Variable(a +\n  b)", "{0}", "(a +\n  b)"),
        ("f'{Variable(a)}'", "{0}.to('cpu')", "f'{a.to(\"cpu\")}'"),
        ("Variable(1)", "{0}.real", "(1).real"),
    ],
)
def test_replacements(before, template, after):
    program = Program(f"y = {before}\n")
    assert program.apply(program.unwrapped(template) + program.sites()) == f"y = {after}\n"


def test_a_replacement_keeps_comments_and_drops_edits_outside_its_parts():
    assert mended("y = Variable(  # One.\n    a,  # Two.\n)\n") == "# One.\n# Two.\ny = a\n"
    program = Program("y = a.data[0]\n")
    edits = [program.replace("a.data[0]", "{0}.item()", "a"), *program.sites()]
    assert program.apply(edits) == "y = a.item()\n"
    edits = [program.replace("a.data", "f({0})", "a.data"), *program.sites()]
    assert program.apply(edits) == "y = f(a.detach())[0]\n"


@pytest.mark.parametrize("terms", [330, 900])
def test_long_sums(terms):
    total = " + ".join(["b"] * terms)
    after = f"{HEAD}{W}\n    a.set_({total} + \\\n    c)\n"
    assert mended(f"{HEAD}a.data = Variable({total}) + \\\nc\n") == after


@pytest.mark.parametrize(
    ("imports", "after", "name"),
    [
        ("import torch as th", None, "th.nn.Parameter"),
        ("import torch.nn", None, "torch.nn.Parameter"),
        ("import torch\nimport torch.nn as nn", None, "nn.Parameter"),
        ("import torch\nfrom torch.nn.parameter import Parameter", None, "Parameter"),
        ("import torch\nfrom torch import nn\nnn = 1", None, "torch.nn.Parameter"),
        ("try:\n    import torch\nexcept E:\n    torch = None", None, "torch.nn.Parameter"),
        (
            "import os\n\nimport numpy\nimport yaml\nfrom a import b\nfrom torch import optim",
            "import os\n\nimport numpy\nimport torch\nimport yaml\nfrom a import b\n"
            "from torch import optim",
            "torch.nn.Parameter",
        ),
        (
            "if ok:\n    from torch import optim",
            "if ok:\n    import torch\n    from torch import optim",
            "torch.nn.Parameter",
        ),
        (
            "from torch import optim\ntorch = 'lamp'",
            "import torch as th\nfrom torch import optim\ntorch = 'lamp'",
            "th.nn.Parameter",
        ),
    ],
)
def test_how_torch_is_named(imports, after, name):
    program = Program(f"{imports}\ndef f(a):\n    return Variable(a)\n")
    result = program.apply(program.unwrapped("torch.nn.Parameter({0})"))
    assert result == f"{after or imports}\ndef f(a):\n    return {name}(a)\n"


@pytest.mark.parametrize(
    ("before", "expected"),
    [
        (
            "if TYPE_CHECKING:\n    import torch\ndef f():\n    'Doc.'\n",
            "'Doc.'\n    import torch\n\n",
        ),
        ("import torch\ndef f(torch):\n", "import torch as th\n"),
        (
            "import torch\ndef f():\n    if c:\n        import torch\n",
            "():\n    import torch\n\n    if",
        ),
        ("import os\nfrom a import jit\n@jit.script\ndef f():\n", "os\nimport torch\nfrom a"),
        (
            "from a import *\ndef f():\n    torch.f()\n",
            "*\ndef f():\n    torch.f()\n    with torch.",
        ),
        ("#!/bin/python\nif c:\n", "python\nimport torch\n\nif c:"),
        ("from __future__ import annotations\nif c:\n", "annotations\n\nimport torch\nif c:"),
    ],
)
def test_where_torch_is_imported(before, expected):
    assert expected in mended(before + "    a.data.f()\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("import os\nfrom t import Variable\n\n", "import os\n\n"),
        ("import os\n\nfrom t import Variable\n\n\n", "import os\n\n\n"),
        (
            "from t import Variable\n\n'A Variable.'\n# Variable(a)\n",
            "'A Variable.'\n# Variable(a)\n",
        ),
        ("from t import F, Variable\n", "from t import F\n"),
        ("from t import (\n    F,\n    Variable,\n)\n", "from t import (\n    F,\n)\n"),
        ("from t import Variable  # Why.\n", "# Why.\n"),
        ("from t import Variable as Variable\n", None),
        ("from t import Variable\n__all__ = ['Variable']\n", None),
        ("from t import Variable\nx: 'list[Variable]'\n", None),
        ("from t import Variable\nisinstance(a, Variable)\n", None),
        ("try:\n    from t import Variable\nexcept E:\n    pass\n", None),
    ],
)
def test_an_import_goes_with_its_last_use(before, after):
    assert mended(before + "y = Variable(a)\n") == (after or before) + "y = a\n"


def test_an_import_that_others_may_use_stays(tmp_path):
    program, after = Program("from t import Variable\nVariable(a)\n"), "from t import Variable\na\n"
    assert program.apply(program.unwrapped(), str(tmp_path / "__init__.py")) == after
    assert program.apply(program.unwrapped(), exported={"Variable"}) == after


def test_a_result_that_would_not_compile_is_refused():
    program = Program("def f():\n    y = a\n")
    with pytest.raises(SourceError, match="would not compile"):
        program.apply([program.replace("a", "await {0}", "a")])


def test_any_subset_applies_and_keeps_every_comment():
    cases = [before for before, _ in STATEMENTS + VALUES_FIRST]
    chance = random.Random(0)
    for _ in range(60):
        program = Program(HEAD + in_method("\n".join(chance.sample(cases, 6))) + "\n")
        chosen = [node for node in program.data if chance.random() < 0.6]
        options = {"value_first": chance.random() < 0.5}
        edits = [
            edit
            for node in chosen
            for edit in program.site(node, hoists=chance.random() < 0.8, **options)
        ]
        result = program.apply(edits)
        assert result.count("#") == program.text.count("#")
        assert len(Program(result).data) <= len(program.data) - len(chosen)


def test_a_rewritten_program_computes_the_same():
    before = """
import torch as th
from torch.autograd import Variable
def run():
    a, b = (th.full((2,), value, requires_grad=True) for value in (1.0, 2.0))
    a.data, b.data = b.data * 2, a.data + 5
    for p in (a, b): p.data.mul_(3); p.data += 1
    old = a
    a.data = a = b.data - 1
    new_b = 7
    b.data = Variable(a + old.data) * 2
    return old.tolist(), a.tolist(), b.tolist(), b.requires_grad, new_b, f"{a.data = }"
"""
    after, results = mended(before), []
    for program in (before, after):
        exec(program, scope := {})
        results.append(scope["run"]())
    assert not Program(after).data and "Variable" not in after
    assert results[0] == results[1]


def test_finding_and_marking_do_not_import_libcst():
    modules = "torchmend.commands.check, torchmend_codemods.style"
    code = f"import sys, {modules}; sys.exit('libcst' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

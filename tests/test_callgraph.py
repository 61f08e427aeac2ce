"""Who calls whom, and how torch runs a function."""

import pytest

from analysed import Analysed, spelled
from torchmend_codemods.analysis.calls import Context


def callers(code, name="target"):
    calls = code.program.graph.callers(code.function(name)).calls
    return {call.op.function.name for call in calls}


@pytest.mark.parametrize(
    "route",
    [
        "def caller():\n    target(1)",
        "other = target\ndef caller():\n    other(1)",
        "table = {'a': target}\ndef caller(name):\n    table[name](1)",
        "hooks = []\nhooks.append(target)\ndef caller():\n    for hook in hooks:\n        hook(1)",
        "def caller(function):\n    function(1)\ncaller(target)",
        "def pick():\n    return target\ndef caller():\n    pick()(1)",
        "from functools import partial\nbound = partial(target, 1)\ndef caller():\n    bound()",
        "def caller(model):\n    model.apply(target)",
        "class C:\n    def __init__(self):\n        self.hook = target\n"
        "    def caller(self):\n        self.hook(1)",
    ],
)
def test_a_function_is_followed_to_where_it_is_called(route):
    found = callers(Analysed(f"def target(x): pass\ndef bystander():\n    len([])\n{route}"))
    assert "caller" in found and "bystander" not in found


def test_a_method_is_called_on_any_object_that_may_be_of_its_class():
    code = Analysed("""
        class Own:
            def target(self): pass
        class Heir(Own): pass
        class Other:
            def target(self): pass
        def by_heir(): Heir().target()
        def by_unknown(thing): thing.target()
        def by_other(): Other().target()
    """)
    assert callers(code) == {"by_heir", "by_unknown"}


def test_every_file_is_searched_and_an_unreadable_one_is_named(tmp_path):
    files = {f"m{n}.py": f"from main import target\ndef f{n}(): target()" for n in range(30)}
    files["old.py"] = "from main import target\nprint target()"
    code = Analysed("def target(): pass", tmp_path, files)
    assert callers(code) == {f"f{n}" for n in range(30)}
    unreadable = code.program.graph.callers(code.function("target")).unreadable
    assert [file.name for file in unreadable] == ["old.py"]


def test_arguments_come_by_position_and_by_keyword():
    code = Analysed("class C:\n    def f(self, a, b): pass\nC().f(1, 2)\nC().f(b=3, a=4)")
    parameter = code.function("f").body.parameters["b"]
    assert spelled(code.program.graph.arguments(parameter)) == ["2", "3"]


@pytest.mark.parametrize(
    "use", ["sorted(things, key=f)", "max(things, key=f)", "filter(f, things)", "iter(f, None)"]
)
def test_an_unseen_argument_is_not_left_out(use):
    code = Analysed(f"def f(x): pass\nf(1)\n{use}")
    assert None in code.program.graph.arguments(code.function("f").body.parameters["x"])


def test_map_hands_over_the_elements():
    code = Analysed("def f(x): pass\nlist(map(f, things))")
    (given,) = code.program.graph.arguments(code.function("f").body.parameters["x"])
    assert given.args[0].name == "things"


def test_calling_a_module_runs_its_forward():
    code = Analysed("""
        from torch import nn
        class Base(nn.Module):
            def forward(self, x): return x
        class Net(Base): pass
        net = Net()
        net(1)
    """)
    assert [call.function for call in code.program.callees(code.op("net(1)"))] == [
        code.function("forward")
    ]


@pytest.mark.parametrize(
    ("use", "expected"),
    [
        ("outer(1)", set()),
        ("torch.jit.trace(outer, 1)", {Context.TRACED}),
        ("torch.jit.script(outer)", {Context.SCRIPTED}),
        ("@torch.compile\ndef g(x):\n    outer(x)", {Context.COMPILED}),
        ("torch.func.jvp(outer, (1,), (1,))", {Context.FORWARD_MODE, Context.FUNCTIONAL}),
        ("torch.nn.ReLU().register_forward_hook(outer)", {Context.PASS}),
    ],
)
def test_a_context_reaches_the_functions_below(use, expected):
    code = Analysed(f"import torch\ndef inner(x): outer(x)\ndef outer(x): inner(x)\n{use}")
    graph, inner = code.program.graph, code.function("inner")
    assert {each for each in Context if graph.runs_in(inner, frozenset({each}))} == expected


def test_a_file_that_cannot_be_parsed_may_call_by_the_name_that_an_import_gave(tmp_path):
    neighbours = {
        "api.py": "from main import decay as shrink",
        "template.py": "from api import shrink\n{% raw %}",
    }
    code = Analysed("def decay(model): pass", tmp_path, neighbours)
    unreadable = code.program.graph.callers(code.function("decay")).unreadable
    assert [file.name for file in unreadable] == ["template.py"]

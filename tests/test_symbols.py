"""What names refer to, across scopes and imports."""

import pytest

from analysed import Analysed, spelled

HELPER = "def helper(): pass"


@pytest.mark.parametrize(
    ("start", "name", "expected"),
    [
        ("import torch as th", "th.nn.Linear", "torch.nn.Linear"),
        ("import torch.nn.functional as G", "G.relu", "torch.nn.functional.relu"),
        ("from torch.nn import Linear as L", "L", "torch.nn.Linear"),
        ("import torch\nquiet = torch.no_grad", "quiet", "torch.no_grad"),
        ("from torch.nn import *", "Linear", "torch.nn.Linear"),
        ("from torch.nn import *", "len", "len"),
        (
            "try:\n    import torch\nexcept ImportError:\n    torch = None",
            "torch.ones",
            "torch.ones",
        ),
        ("def len(x): pass", "len", ""),
    ],
)
def test_outside_names(start, name, expected):
    code = Analysed(f"{start}\ndef f():\n    use({name})")
    assert code.program.symbols.dotted(code.argument("use")) == expected


def test_a_parameter_hides_an_import():
    code = Analysed("import torch\ndef f(torch):\n    use(torch.ones)")
    assert code.program.symbols.dotted(code.argument("use")) == ""


def test_a_method_sees_the_enclosing_function_and_not_its_class():
    code = Analysed("""
        x = 1
        def outer():
            x = 2
            class C:
                x = 3
                def method(self):
                    use(x)
    """)
    assert spelled(code.program.symbols.resolve(code.argument("use"))) == ["2"]


def test_a_global_has_what_any_function_stores():
    code = Analysed("x = 1\ndef store():\n    global x\n    x = 2\ndef f():\n    use(x)")
    assert spelled(code.program.symbols.resolve(code.argument("use"))) == ["1", "2"]


@pytest.mark.parametrize(
    ("statement", "name", "exports"),
    [
        ("from pkg.core import helper", "helper", ""),
        ("import pkg.core", "pkg.core.helper", ""),
        ("from pkg import core as c", "c.helper", ""),
        ("from pkg import helper", "helper", "from .core import helper"),
        ("from pkg import other", "other", "from .core import helper as other"),
        ("from pkg import *", "helper", "from .core import *"),
        ("from pkg import helper", "helper", "from main import *\nfrom .core import *"),
    ],
)
def test_imports_lead_to_the_definition(tmp_path, statement, name, exports):
    files = {"pkg/__init__.py": exports, "pkg/core.py": HELPER, "elsewhere/core.py": HELPER}
    code = Analysed(f"{statement}\ndef f():\n    use({name})", tmp_path, files)
    (function,) = code.program.symbols.functions(code.argument("use"))
    assert (function.module.name, function.name) == ("pkg/core.py", "helper")


def test_torch_is_known_through_another_file(tmp_path):
    files = {"common.py": "import torch as backend"}
    code = Analysed("from common import backend\nuse(backend.ones)", tmp_path, files)
    assert code.program.symbols.dotted(code.argument("use")) == "torch.ones"


def test_the_readers_of_a_variable_are_found_in_other_files(tmp_path):
    files = {
        "reader.py": "import main\nprint(main.table)",
        "namesake.py": "table = 1\ndef f():\n    return table",
    }
    code = Analysed("table = build()", tmp_path, files)
    loads = code.program.symbols.loads(code.op("build()"))
    assert {load.function.module.name for load in loads} == {"reader.py"}

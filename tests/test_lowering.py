"""Functions become operations in evaluation order, with use-def chains and paths between them."""

import ast
from textwrap import indent

import pytest

from analysed import Analysed, spelled
from torchmend_codemods.analysis.ir import Kind, after, before, definitions, dominates, key, members


def lowered(lines):
    return Analysed("def f():\n" + indent(lines, "    "))


def calls(code, mask=None):
    """The one-letter functions that are called, in the order of their operations."""
    function = code.function("f")
    ops = function.body.ops if mask is None else members(function, mask)
    names = (ast.unparse(op.node.func) for op in ops if op.kind is Kind.CALL)
    return "".join(name for name in names if len(name) == 1)


@pytest.mark.parametrize(
    "statement",
    [
        "a() + b() * c()",
        "c(a(), key=b())",
        "b()[c()] = a()",
        "a()[b()] += c()",
        "b().x = c().y = a()",
        "b().x, c().y = a()",
        "x = b() if a() else c()",
        "x = {a(): b(), 1: c()}",
        "x = [c() for _ in a() if b()]",
        "x = f'{a()} {b():{c()}}'",
        "a() < b() < c()",
        "with a(), b():\n    c()",
    ],
)
def test_operations_are_in_evaluation_order(statement):
    assert calls(lowered(statement)) == "abc"


@pytest.mark.parametrize(
    ("lines", "reaching"),
    [
        ("x = 1\nx = 2\nuse(x)", "2"),
        ("x, y = 1, 2\nx, y = y, x\nuse(x)", "2"),
        ("x = 1\nif a():\n    x = 2\nuse(x)", "12"),
        ("x = 1\nif a():\n    x = 2\nelse:\n    x = 3\nuse(x)", "23"),
        ("x = 1\nif a():\n    x = 2\n    return\nuse(x)", "1"),
        ("x = 1\na() and (x := 2)\nuse(x)", "12"),
        ("x = 1\nfor _ in a():\n    use(x)\n    x = 2", "12"),
        ("x = 1\nwhile a():\n    x = 2\nuse(x)", "12"),
        ("x = 1\nfor _ in a():\n    use(x)\n    x = 2\n    break", "1"),
        (
            "x = 1\nfor _ in a():\n    x = 2\n    if b():\n        continue\n    x = 3\nuse(x)",
            "123",
        ),
        ("for _ in a():\n    x = 1\n    if b():\n        break\nelse:\n    x = 2\nuse(x)", "12"),
        ("x = 1\ntry:\n    a()\n    x = 2\n    b()\n    x = 3\nexcept E:\n    pass\nuse(x)", "123"),
        ("x = 1\ntry:\n    x = 2\nfinally:\n    x = 3\nuse(x)", "3"),
        ("x = 1\nmatch a():\n    case 0:\n        x = 2\nuse(x)", "12"),
        ("x = 1\n[x for x in a()]\nuse(x)", "1"),
    ],
)
def test_the_definitions_that_reach_a_use(lines, reaching):
    assert "".join(spelled(definitions(lowered(lines).argument("use")))) == reaching


@pytest.mark.parametrize(
    ("lines", "earlier", "later"),
    [
        ("a()\nx()\nb()", "a", "b"),
        ("if a():\n    x()\nelse:\n    b()\nc()", "a", "c"),
        ("if a():\n    return x()\nb()", "a", ""),
        ("if a():\n    raise b()\nx()", "a", ""),
        ("for _ in a():\n    b()\n    x()\n    c()\nd()", "abxc", "bxcd"),
        ("for _ in a():\n    x()\n    break\nb()", "a", "b"),
        ("while a():\n    x()\nb()", "ax", "axb"),
        ("try:\n    x()\nexcept E:\n    b()\nelse:\n    a()\nc()", "", "abc"),
        ("try:\n    return x()\nfinally:\n    a()", "", "a"),
        ("try:\n    return a()\nfinally:\n    x()", "a", ""),
        ("[a(x()) for _ in b()]", "bxa", "xa"),
    ],
)
def test_what_can_run_before_and_after(lines, earlier, later):
    code = lowered(lines)
    assert calls(code, before([code.op("x()")])) == earlier
    assert calls(code, after(code.op("x()"))) == later


def test_a_return_leaves_through_the_exit_of_its_with():
    code = lowered("with a():\n    return x()")
    assert Kind.EXIT in {op.kind for op in members(code.function("f"), after(code.op("x()")))}
    assert code.op("x()").contexts == (code.op("a()"),)


def test_a_stop_ends_only_the_paths_that_it_is_on():
    code = lowered("a()\nif b():\n    c()\n    d()\ne()")
    assert calls(code, after(code.op("a()"), code.op("c()").bit)) == "bce"
    assert calls(code, before([code.op("d()")], code.op("b()").bit)) == "c"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("a()\nif c():\n    b()", True),
        ("with c():\n    a()\nb()", True),
        ("for _ in c():\n    a()\n    b()", True),
        ("if c():\n    a()\nelse:\n    return\nb()", True),
        ("b()\na()", False),
        ("if c():\n    a()\nb()", False),
        ("c() or a()\nb()", False),
        ("for _ in c():\n    a()\nb()", False),
        ("try:\n    c()\n    a()\nexcept E:\n    pass\nb()", False),
    ],
)
def test_dominance(lines, expected):
    code = lowered(lines)
    assert dominates(code.op("a()"), code.op("b()")) == expected


def test_two_spellings_of_one_object_have_one_key():
    code = lowered("m = a()\nw = m.weight\nuse(w.data, m.weight, m.bias)\nm = b()\nuse(m.weight)")
    assert key(code.op("w.data")) == key(code.op("m.weight", 1))
    assert key(code.op("w.data")) not in (key(code.op("m.bias")), key(code.op("m.weight", 2)))

"""Changes how a program looks, and not what it does."""

import ast
import re

import black
import torch
from torch import nn

# Names that would mislead an analysis which went by them.
MISLEADING = "config args opt optim_state loss_fn step logger batch labels stats cache snapshot"
# Members that torch or Python give a meaning.
RESERVED = {
    "main",
    "self",
    "weight",
    "bias",
    "step",
    "param_groups",
    "state",
    "defaults",
    "bucket",
}.union(
    *map(
        dir,
        (torch, nn.functional, torch.Tensor, nn.Linear(1, 1), torch.autograd.Function, list, dict),
    )
)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
IMPORTS = (ast.Import, ast.ImportFrom)
BINDING_OR_LEAVING = (ast.NamedExpr, ast.Await, ast.Yield, ast.YieldFrom, ast.comprehension)


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def bound_names(tree):
    stored = {node.id for node in nodes(tree, ast.Name) if isinstance(node.ctx, ast.Store)}
    return stored | {node.arg for node in nodes(tree, ast.arg)}


def imported_names(tree):
    return {(node.asname or node.name).partition(".")[0] for node in nodes(tree, ast.alias)}


def rename(tree, draw):
    """Give variables, functions, classes and attributes meaningless or misleading names."""
    text = ast.unparse(tree)
    members = {node.attr for node in nodes(tree, ast.Attribute)}
    own = {node.attr for node in nodes(tree, ast.Attribute) if isinstance(node.ctx, ast.Store)}
    own |= {node.name for node in nodes(tree, DEFINITIONS)}
    quoted = " ".join(str(node.value) for node in nodes(tree, ast.Constant))
    fixed = RESERVED | imported_names(tree) | set(re.findall(r"\w+", quoted))
    fixed |= {node.arg for node in nodes(tree, ast.keyword)}
    names = sorted(n for n in ((bound_names(tree) - members) | own) - fixed if n[:2] != "__")
    unused = [name for name in MISLEADING.split() if not re.search(rf"\b{name}\b", text)]
    pool = draw.sample(unused, len(unused)) if draw.random() < 0.5 else []
    draw.shuffle(names)
    new = {name: pool.pop() if pool else f"v{number}" for number, name in enumerate(names)}
    return ast.parse(re.sub(r"\b[^\W\d]\w*", lambda word: new.get(word[0], word[0]), text))


def is_write(statement):
    if not isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign):
        return False
    text = ast.unparse(statement)
    is_movable = not bound_names(statement) and not nodes(statement, BINDING_OR_LEAVING)
    writes = re.match(r"[\w.\[\]]+\.data\b(\S* \S*= |.*_\()", text)
    return bool(writes) and is_movable and "super()" not in text


def wrap(tree, draw):
    """Move each write into a chain of helpers, called directly, from a table or on an object."""
    at_top = imported_names(
        ast.Module([each for each in tree.body if isinstance(each, IMPORTS)], [])
    )
    variables, helpers = bound_names(tree) | (imported_names(tree) - at_top), []

    class Wrapper(ast.NodeTransformer):
        def visit(self, node):
            if not is_write(node):
                return self.generic_visit(node)
            used = {name.id for name in nodes(node, ast.Name)} & variables
            given, code = ", ".join(sorted(used)), ast.unparse(node)
            for _ in range(draw.choice([1, 1, 2, 8])):
                name = f"helper{len(helpers)}"
                function = f"def {name}({given}):\n    {code}\n"
                method = f"class C{name}:\n    def run(this, {given}):\n        {code}\n"
                definition, callee = draw.choice(
                    [
                        (function, name),
                        (function, name),
                        (f"{function}{name}_table = {{'a': {name}}}", f"{name}_table['a']"),
                        (method, f"C{name}().run"),
                    ]
                )
                helpers.append(definition)
                code = f"{callee}({given})"
            return ast.parse(code).body[0]

    tree = Wrapper().visit(tree)
    first = next(at for at, each in enumerate(tree.body) if not isinstance(each, IMPORTS))
    tree.body[first:first] = ast.parse("\n".join(helpers)).body
    return tree


def spread(tree, draw):
    """Move definitions into packages, some behind a re-export. Returns the text by path."""
    header = [ast.unparse(each) for each in tree.body if isinstance(each, IMPORTS)]
    rest = [each for each in tree.body if not isinstance(each, IMPORTS)]
    staying = {each.name for each in rest if isinstance(each, DEFINITIONS)}
    for each in rest:
        staying |= set() if isinstance(each, DEFINITIONS) else bound_names(each)
    files, imports = {}, {}
    for each in [each for each in rest if isinstance(each, DEFINITIONS)]:
        used = {name.id for name in nodes(each, ast.Name)} - {each.name}
        if each.name == "main" or used & staying or nodes(each, ast.Global):
            continue
        package, is_exported = f"package{len(imports)}", draw.random() < 0.5
        needed = [line for name, line in imports.items() if name in used]
        files[f"{package}/core.py"] = "\n".join([*header, *needed, ast.unparse(each), ""])
        export = draw.choice([each.name, "*"] if each.name[0] != "_" else [each.name])
        files[f"{package}/__init__.py"] = f"from .core import {export}\n" * is_exported
        imports[each.name] = f"from {package}{'.core' * (not is_exported)} import {each.name}"
        staying.discard(each.name)
        rest.remove(each)
    main = "\n".join([*header, *imports.values(), *map(ast.unparse, rest), ""])
    return {**files, "main.py": main}


def add_importers(files, draw):
    """Add files that import a definition and sort before its real caller."""
    found = [
        (path.removesuffix(".py").replace("/", "."), each.name)
        for path, text in files.items()
        for each in ast.parse(text).body
        if isinstance(each, DEFINITIONS)
    ]
    importers = {}
    for number in range(8):
        module, name = draw.choice(found)
        importers[f"about{number}.py"] = f"from {module} import {name}\n\nprint({name}.__doc__)\n"
    return {**files, **importers}


def annotate(tree):
    """Declare the variables and fields of functions, in a way that says nothing."""
    declared = {name for node in nodes(tree, (ast.Global, ast.Nonlocal)) for name in node.names}

    class Annotator(ast.NodeTransformer):
        def visit_Assign(self, node):
            target, *others = node.targets
            spelled = ast.unparse(target)
            if others or spelled in declared or not re.fullmatch(r"(self\.)?\w+", spelled):
                return node
            return ast.AnnAssign(target, ast.Constant("object"), node.value, "." not in spelled)

    for function in nodes(tree, ast.FunctionDef):
        if not nodes(function, ast.ClassDef):
            Annotator().visit(function)


def shorten_torch(tree):
    """Import it as `th`, unless the name means more."""
    if "torch" in bound_names(tree):
        return
    imports = [each for node in nodes(tree, ast.Import) for each in node.names if not each.asname]
    plain = [each for each in imports if each.name.partition(".")[0] == "torch"]
    if all(each.name == "torch" for each in plain):
        for each in plain:
            each.asname = "th"
        for node in nodes(tree, ast.Name) if plain else ():
            node.id = "th" if node.id == "torch" else node.id


def respell(texts, draw):
    """The same files with annotations, another name for torch, or other line lengths and ends."""
    shares_names, files = any("import *" in text for text in texts.values()), {}
    for path, source in texts.items():
        tree = ast.parse(source)
        for change in (annotate,) if shares_names else (annotate, shorten_torch):
            if draw.random() < 0.5:
                change(tree)
        mode = black.Mode(line_length=draw.choice((40, 60, 88)))
        text = black.format_str(ast.unparse(ast.fix_missing_locations(tree)), mode=mode)
        files[str(path)] = text.replace("\n", draw.choice(("\n", "\r\n")))
    return files


def disguise(source, draw):
    """The program in some of the disguises, as text by path."""
    tree = ast.parse(source)
    for change in (wrap, rename):
        tree = change(tree, draw) if draw.random() < 0.7 else tree
    files = spread(tree, draw) if draw.random() < 0.6 else {"main.py": ast.unparse(tree) + "\n"}
    return add_importers(files, draw) if draw.random() < 0.3 else files

"""The public surface is declared, documented, and all that one package uses of another."""

import ast
import inspect
from functools import cache, cached_property
from importlib import import_module
from importlib.util import resolve_name
from itertools import pairwise

import pytest

from loom import LoomError
from tests.support import ROOT


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def is_private(name):
    return any(part.startswith("_") and not part.endswith("__") for part in name.split("."))


def package_of(name):
    return ".".join(name.split(".")[:2])


SOURCES = {module_name(path): path for path in sorted((ROOT / "loom").rglob("*.py"))}
PUBLIC = [name for name in SOURCES if not is_private(name) and name != "loom.__main__"]
PACKAGES = sorted({package_of(name) for name in PUBLIC})


@cache
def tree(module):
    return ast.parse(SOURCES[module].read_text("utf-8"))


def imports(module, nodes=None):
    """Each module of Loom that `module` imports from, with the name imported, if any."""
    parent = module if SOURCES[module].name == "__init__.py" else module.rpartition(".")[0]
    for node in nodes or ast.walk(tree(module)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names if alias.name in SOURCES)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), parent)
            for alias in node.names if source in SOURCES else ():
                submodule = f"{source}.{alias.name}"
                yield (submodule, None) if submodule in SOURCES else (source, alias.name)


def exports(module):
    return getattr(import_module(module), "__all__", [])


def public_modules(package):
    return [module for module in PUBLIC if package_of(module) == package]


def in_export_order(name):
    """As ruff sorts `__all__`: constants, then classes, then functions."""
    return (0 if name.isupper() and len(name) > 1 else 1 if name[0].isupper() else 2), name


def offered(module):
    """The public names that a module defines, and those that a package takes from its modules."""
    for node in tree(module).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef):
            yield node.name
    if SOURCES[module].name == "__init__.py":
        for source, name in imports(module, tree(module).body):
            if name and source.startswith(f"{module}."):
                yield name


@pytest.mark.parametrize("package", PACKAGES)
def test_each_public_module_has_a_sorted_and_complete_list_of_exports(package):
    modules = public_modules(package)
    assert [module for module in modules if not exports(module)] == [], "add __all__, or a _"
    for module in modules:
        names = exports(module)
        assert list(names) == sorted(set(names), key=in_export_order), module
        assert [name for name in names if not hasattr(import_module(module), name)] == []
        assert {name for name in offered(module) if not is_private(name)} <= set(names), module


@pytest.mark.parametrize("package", PACKAGES)
def test_every_error_is_exported(package):
    exported = {name for module in public_modules(package) for name in exports(module)}
    errors = {
        name
        for module in SOURCES
        if package_of(module) == package and package != "loom.cli"  # Its errors end the process.
        for name, value in vars(import_module(module)).items()
        if inspect.isclass(value) and issubclass(value, LoomError) and value.__module__ == module
    }
    assert {name for name in errors if not is_private(name)} <= exported


def has_docstring(module, name):
    """Whether the definition has one. That of a constant or an alias is the string after it."""
    for node, following in pairwise([*tree(module).body, None]):
        match node:
            case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef() if node.name == name:
                if ast.get_docstring(node):
                    return True
            case ast.Assign(targets=[ast.Name(id=found)]) | ast.AnnAssign(ast.Name(id=found)):
                if found == name:
                    return isinstance(following, ast.Expr) and type(following.value) is ast.Constant
    return any(has_docstring(source, name) for source, found in imports(module) if found == name)


def methods_without_docstring(value):
    members = {}
    for base in reversed(value.__mro__) if inspect.isclass(value) else ():
        members |= vars(base)
    for name, member in members.items():
        match member:
            case property(fget=function) | cached_property(func=function):
                pass
            case _:
                function = getattr(member, "__func__", member)
        is_ours = inspect.isfunction(function) and function.__module__ in SOURCES
        if is_ours and not name.startswith("_") and not function.__doc__:
            yield function.__qualname__


@pytest.mark.parametrize("package", PACKAGES)
def test_every_export_and_public_method_has_a_docstring(package):
    missing = set()
    for module in public_modules(package):
        for name in exports(module):
            missing.update(() if has_docstring(module, name) else [name])
            missing.update(methods_without_docstring(getattr(import_module(module), name)))
    assert not missing, ", ".join(sorted(missing))


def is_internal(module, name):
    if is_private(f"{module}.{name or ''}"):
        return True
    # A public module that has no `__all__` fails the first test instead.
    return bool(name and exports(module) and name not in exports(module))


@pytest.mark.parametrize("package", PACKAGES)
def test_a_package_imports_only_what_others_export(package):
    internals = [
        f"{module} imports {source}.{name or '*'}"
        for module in SOURCES
        if package_of(module) == package
        for source, name in imports(module)
        if package_of(source) != package and is_internal(source, name)
    ]
    assert not internals, "\n".join(internals)

"""Writes `libdsec/sync/twins.py` from the async classes. Run it after changing their methods."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
TARGET = ROOT / "libdsec/sync/twins.py"
MODULES = {
    "Job": "libdsec.job",
    "Process": "libdsec.sandbox.process",
    "Forward": "libdsec.sandbox.forward",
    "Shell": "libdsec.sandbox.shell",
    "Sandbox": "libdsec.sandbox.sandbox",
    "DSecClient": "libdsec.client",
}
RENAMED = {"__aenter__": "__enter__", "__aexit__": "__exit__", "__repr__": "__repr__"}
HEADER = '''\
"""The blocking twins of the async classes. Do not edit: `scripts/generate_sync.py` writes it."""

from collections.abc import Generator
from typing import Any, cast

from libdsec.sync import loop
'''

Method = ast.FunctionDef | ast.AsyncFunctionDef


def generate() -> str:
    imports, classes = [], []
    for name, module in MODULES.items():
        tree = ast.parse((ROOT / f"{module.replace('.', '/')}.py").read_text())
        imports.append(f"from {module} import {name} as Async{name}")
        for node in tree.body:
            if isinstance(node, ast.ImportFrom):
                kept = [alias.name for alias in node.names if alias.name not in MODULES]
                imports += [f"from {node.module} import {each}" for each in kept]
            elif isinstance(node, ast.Import):
                imports.append(ast.unparse(node))
            elif isinstance(node, ast.ClassDef) and node.name == name:
                classes.append(twin_class(node))
    source = HEADER + "\n".join(dict.fromkeys(imports)) + "\n\n" + "\n\n".join(classes)
    return ruff(ruff(source, "check", "--fix-only", "--select=F401,F811,I"), "format")


def twin_class(original: ast.ClassDef) -> str:
    parts = [f"class {original.name}:\n    {docstring(original)}"]
    for method in original.body:
        if not isinstance(method, Method):
            continue
        if method.name == "__init__":
            parts.append(constructor(original.name, method))
        elif method.name in RENAMED or not method.name.startswith("_"):
            parts.append(twin_method(method))
    return "\n\n".join(parts)


def constructor(name: str, method: Method) -> str:
    if public := re.search(r"self\.([a-z]\w*)", ast.unparse(method)):
        sys.exit(f"make {name}.{public[1]} a property, so that its twin has it")
    if name == "DSecClient":
        signature = ast.unparse(method.args)
        inner = f"Async{name}({passed_on(method.args)})"
    else:
        signature, inner = f"self, inner: Async{name}", "inner"
    return f"    def __init__({signature}) -> None:\n        self._inner = {inner}"


def twin_method(method: Method) -> str:
    assert method.returns
    written = ast.unparse(method.returns)
    returns = written.strip("'")  # A class names itself in quotes.
    is_property = any(ast.unparse(each) == "property" for each in method.decorator_list)
    call = f"self._inner.{method.name}" + ("" if is_property else f"({passed_on(method.args)})")
    if item := re.fullmatch(r"AsyncGenerator\[(.+)\]", returns):
        written = f"Generator[{item[1]}]"
        body = f"return loop.iterate({call}, {item[1] if item[1] in MODULES else 'loop.as_it_is'})"
    else:
        body = returning(
            f"loop.run({call})" if isinstance(method, ast.AsyncFunctionDef) else call, returns
        )
    shadows = any(argument.arg == "id" for argument in method.args.args)
    lines = [
        "@property" if is_property else "",
        f"def {RENAMED.get(method.name, method.name)}({ast.unparse(method.args)}) -> {written}:"
        + ("  # noqa: A002" if shadows else ""),
        f"    {docstring(method)}",
        f"    {body}",
    ]
    return "\n".join(f"    {line}" for line in lines if line.strip())


def returning(value: str, annotation: str) -> str:
    if annotation == "None":
        return value
    if annotation == "Self":
        return f"{value}; return self"
    if annotation in MODULES:
        return f"return {annotation}({value})"
    if (item := re.fullmatch(r"list\[(\w+)\]", annotation)) and item[1] in MODULES:
        return f"return [{item[1]}(each) for each in {value}]"
    return f"return {value}"


def passed_on(arguments: ast.arguments) -> str:
    def value(argument: ast.arg) -> str:
        # The async side takes a twin by its id.
        names = re.findall(r"\w+", ast.unparse(argument.annotation)) if argument.annotation else []
        return f"cast(Any, {argument.arg})" if MODULES.keys() & names else argument.arg

    words = [value(each) for each in arguments.args[1:]]
    words += [f"*{value(arguments.vararg)}"] if arguments.vararg else []
    words += [f"{each.arg}={value(each)}" for each in arguments.kwonlyargs]
    words += [f"**{arguments.kwarg.arg}"] if arguments.kwarg else []
    return ", ".join(words)


def docstring(node: ast.ClassDef | Method) -> str:
    text = ast.get_docstring(node, clean=False)
    return f'"""{text}"""' if text else ""


def ruff(source: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "ruff", *arguments, "-q", f"--stdin-filename={TARGET}", "-"]
    return subprocess.check_output(command, input=source, text=True, cwd=ROOT)


if __name__ == "__main__":
    TARGET.write_text(generate())

"""The built-in corpora, taken from the source files of the running interpreter's standard library."""

import ast
import inspect
import os
import random
import re
import sysconfig
import textwrap
from collections.abc import Iterator
from pathlib import Path

from dropout_decay.base.errors import InputError

# Tests, generated tables, and the packages that distributions ship separately.
_LEFT_OUT = re.compile(
    r"tests?|(site|dist)-packages|__pycache__|config-.*|_sysconfig.*|sitecustomize\.py|encodings|pydoc_data|"
    r"idlelib|tkinter|turtle.*|lib2to3|distutils|ensurepip|venv"
)
# Prose is the scarcer of the two, so code gets only the modules that have little of it.
_MIN_DOCSTRING_SHARE = 0.12
# Lexing just the comments and strings is many times quicker than parsing every module.
_COMMENT_OR_STRING = re.compile(
    r"#.*"
    r'|"""([^"\\]*(?:(?:\\[\s\S]|"(?!""))[^"\\]*)*)"""'
    r"|'''([^'\\]*(?:(?:\\[\s\S]|'(?!''))[^'\\]*)*)'''"
    r'|"[^"\\\n]*(?:\\[\s\S][^"\\\n]*)*"'
    r"|'[^'\\\n]*(?:\\[\s\S][^'\\\n]*)*'"
)
_BLOCK_OPENING = re.compile(r":\s*\n\s*[rR]?\Z")


def stdlib_folder() -> Path:
    return Path(sysconfig.get_path("stdlib"))


def built_in_documents(name: str, folder: Path) -> list[str]:
    """The docstrings ("python-docs") or function bodies ("python-code"), shuffled with a fixed seed."""
    documents: set[str] = set()
    for source in _module_sources(folder):
        prose = list(docstrings(source))
        is_documented = sum(map(len, prose)) >= _MIN_DOCSTRING_SHARE * len(source)
        if name == "python-docs" and is_documented:
            documents.update(map(inspect.cleandoc, prose))
        elif name == "python-code" and not is_documented:
            documents.update(function_bodies(source))
    if not documents:
        raise InputError(f"{name} needs the standard library's .py files, and {folder} has none. Use --corpus.")
    shuffled = sorted(documents)
    random.Random(0).shuffle(shuffled)
    return shuffled


def _module_sources(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _LEFT_OUT.fullmatch(name)]
        for name in names:
            if name.endswith(".py") and not _LEFT_OUT.fullmatch(name):
                yield Path(parent, name).read_text(encoding="utf-8", errors="replace")


def docstrings(source: str) -> Iterator[str]:
    """The triple-quoted strings that open the module or a block, as they are written."""
    code_before, position = "", 0
    for match in _COMMENT_OR_STRING.finditer(source):
        code_before += source[position : match.start()]
        position = match.end()
        if match[0].startswith("#"):
            continue
        text = match[1] or match[2]
        if text and (code_before.strip() in ("", "r") or _BLOCK_OPENING.search(code_before[-200:])):
            yield text
        code_before = '""'


def function_bodies(source: str) -> Iterator[str]:
    """The bodies of functions and methods, without their docstrings."""
    lines = source.split("\n")
    statements = list(ast.parse(source).body)
    while statements:
        node = statements.pop()
        if isinstance(node, ast.ClassDef | ast.If | ast.Try):
            statements += node.body + getattr(node, "orelse", [])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            body = node.body[1:] if ast.get_docstring(node, clean=False) is not None else node.body
            if body and body[0].lineno > node.lineno:
                code = filter(str.strip, lines[body[0].lineno - 1 : node.end_lineno])
                yield textwrap.dedent("\n".join(code))

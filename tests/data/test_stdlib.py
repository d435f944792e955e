import ast

import pytest

from dropout_decay import load_study
from dropout_decay.base.errors import InputError
from dropout_decay.data.overlap import shared_share
from dropout_decay.data.stdlib import built_in_documents, docstrings, function_bodies, stdlib_folder

MODULE = '''# A comment with """ in it.
"""The module."""
USAGE = """Usage:
"""
raise SystemExit("This module must be read, not imported.")

class Thing:  # noted
    r"""The class, with "quotes"."""

    def method(self):
        """The method."""
        if self:

            return 1
'''


def test_docstrings_and_bodies_are_told_apart():
    assert list(docstrings(MODULE)) == ["The module.", 'The class, with "quotes".', "The method."]
    assert list(function_bodies(MODULE)) == ["if self:\n    return 1"]


@pytest.mark.parametrize("module", ["argparse.py", "statistics.py", "json/decoder.py"])
def test_the_lexer_agrees_with_the_parser(module):
    source = (stdlib_folder() / module).read_text(encoding="utf-8")
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef
    parsed = {ast.get_docstring(node, False) for node in ast.walk(ast.parse(source)) if isinstance(node, kinds)}
    lexed = {text for text in docstrings(source) if "\\" not in text}
    assert len(lexed & parsed) > 0.9 * len(lexed) > 0


def test_a_module_serves_one_corpus_only(tmp_path):
    (tmp_path / "documented.py").write_text(MODULE)
    (tmp_path / "bare.py").write_text(f'def f():\n    """Terse."""\n    return {"1" * 99}\n')
    (tmp_path / "test").mkdir()
    (tmp_path / "test/left_out.py").write_text('"""A test."""')
    assert sorted(built_in_documents("python-docs", tmp_path)) == sorted(docstrings(MODULE))
    assert built_in_documents("python-code", tmp_path) == [f"return {'1' * 99}"]
    with pytest.raises(InputError, match="has none"):
        built_in_documents("python-docs", tmp_path / "absent")


def test_both_are_long_enough_and_share_nothing(prepare):
    docs, code = (prepare(name, vocab_size=1024, val_tokens=200_000) for name in ("python-docs", "python-code"))
    assert (
        min(len(docs.splits.train), len(code.splits.train)) >= load_study("laptop").cells[-1]["stream_token_caps"][-1]
    )
    assert shared_share(docs.text_sample.passages, code.text_sample.passages) == 0
    assert shared_share(docs.text_sample.lines, code.text_sample.lines) < 0.01

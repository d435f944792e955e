import importlib
import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[3] / "docs" / "examples"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["scheduler", "growing_stream", "huggingface_trainer", "lightning_trainer"])
def test_each_example_trains_under_falling_dropout(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    first, second, third = map(float, re.findall(r"stage \d: dropout ([\d.]+)", capsys.readouterr().out))
    assert first > second > third > 0


@pytest.mark.parametrize(("module", "extra"), [("huggingface", "transformers"), ("lightning", "lightning")])
def test_a_missing_extra_is_named(monkeypatch, module, extra):
    monkeypatch.delitem(sys.modules, f"dropout_decay.{module}", raising=False)
    for name in {extra, *(name for name in sys.modules if name.startswith(f"{extra}."))}:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=re.escape(f"pip install 'dropout-decay[{extra}]'")):
        importlib.import_module(f"dropout_decay.{module}")

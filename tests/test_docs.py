import re
import shlex
from pathlib import Path

import pytest

import dropout_decay
from dropout_decay import load_study
from dropout_decay.cli.arguments import parse_arguments
from dropout_decay.cli.main import _COMMANDS

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())


@pytest.mark.parametrize("example", re.findall(r"```toml\n(.*?)```", MANUAL, re.DOTALL), ids=lambda text: text[:12])
def test_each_study_file_is_valid(tmp_path, example):
    (tmp_path / "example.toml").write_text(example)
    assert load_study(tmp_path / "example.toml").name == "example"


def test_each_command_parses():
    commands = re.findall(r"^ *(?:\.venv/bin/)?dropout-decay ([^>#\n]*)", MANUAL.replace("\\\n", " "), re.MULTILINE)
    assert len(commands) > 10
    for command in commands:
        assert parse_arguments(shlex.split(command))["command"] == command.split()[0]


def test_each_link_leads_somewhere():
    for page, text in PAGES.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            linked = (page.parent / target if target else page).read_text(encoding="utf-8")
            headings = [
                re.sub(r"[^\w -]", "", line).strip().lower() for line in re.findall(r"^#+ .*", linked, re.MULTILINE)
            ]
            assert not anchor or anchor.replace("-", " ") in headings, (page.name, target, anchor)


def test_each_command_and_public_name_is_in_its_reference():
    commands = re.findall(r"^\| `(\w+)", PAGES[ROOT / "docs/commands.md"], re.MULTILINE)
    assert set(_COMMANDS) <= set(commands)
    assert [name for name in dropout_decay.__all__ if f"`{name}" not in PAGES[ROOT / "docs/api.md"]] == []

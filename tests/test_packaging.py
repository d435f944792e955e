import ast
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from collections import Counter
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import strict_json

ROOT = Path(__file__).parents[1]
LAYERS = ["schedules", "data", "model", "search", "studies"]
# Each may import from those before it. A module belongs to the longest of these that its name begins with.
ORDER = [
    "base",
    *("schedules.knobs", "schedules.schedule", "schedules.timeline", "schedules.formula", "schedules.families"),
    *("schedules.space", "schedules.training", "data"),
    *(
        "model.protocol",
        "model.run",
        "model.randomness",
        "model.gpt.kernels",
        "model.devices.engine",
        "model.gpt",
        "model.devices",
        "model.training",
        "model",
    ),
    *(
        "search.database",
        "search.settings",
        "search.runs",
        "search.fit",
        "search.samplers",
        "search.trials",
        "search.cluster",
    ),
    *(
        "studies.budget",
        "studies.displayable",
        "studies.claims.statistics",
        "studies.config",
        "studies.claims",
        "studies.report",
        "studies.job",
    ),
    *("studies.commands", "studies", ""),
]
BANNED = {
    **dict.fromkeys(
        ["base", "schedules", "data", "search.fit", "studies.config", "studies.claims"], ("optuna", "torch")
    ),
    **dict.fromkeys(["model", "search.runs", "search.cluster"], ("optuna",)),
    "studies.report": ("optuna", "torch"),
    # It works on a user's torch model, and imports torch when it is handed one.
    "schedules.training": ("optuna",),
}
USES_TORCH_LATE = ROOT / "schedules" / "training"
SOURCE = {
    Path(folder, name): ".".join(Path(folder, name).relative_to(ROOT / "dropout_decay").with_suffix("").parts)
    for folder, _, names in os.walk(ROOT / "dropout_decay", followlinks=True)
    for name in names
    if name.endswith(".py")
}
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def owner(module, among):
    return max((name for name in among if f"{module}.".startswith(f"{name}.")), key=len, default="")


def imports(file):
    """Less those that only a type checker reads."""
    tree = ast.parse(file.read_text(encoding="utf-8"))
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from (
                f"{node.module}.{of.name}" if isinstance(node, ast.ImportFrom) else of.name for of in node.names
            )


def test_imports_point_one_way():
    upward = {
        (module, name)
        for file, module in SOURCE.items()
        for name in imports(file)
        if name.split(".")[0] in BANNED.get(owner(module, BANNED), ())
        or (
            name.startswith("dropout_decay.")
            and ORDER.index(owner(name.removeprefix("dropout_decay."), ORDER)) > ORDER.index(owner(module, ORDER))
        )
    }
    assert len(SOURCE) > 100
    assert not upward


def test_every_import_is_declared_and_the_lowest_versions_are_those_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    declared = {canonicalize_name(of.name): of for of in map(Requirement, project["dependencies"] + extras)}
    owners = packages_distributions()
    imported = {module.split(".")[0] for file in SOURCE for module in imports(file)}
    undeclared = {
        module
        for module in imported - sys.stdlib_module_names - {"dropout_decay"}
        if not declared.keys() & set(map(canonicalize_name, owners.get(module, [])))
    }
    # PyTorch's CUDA builds bring it.
    assert undeclared == {"triton"}
    pins = map(Requirement, (ROOT / "constraints.txt").read_text().splitlines()[1:])
    tested = {canonicalize_name(pin.name): next(iter(pin.specifier)).version for pin in pins}
    for name, requirement in declared.items():
        (lowest,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
        assert Version(tested[name]) == Version(lowest), name


def test_no_folder_has_more_than_14_modules():
    assert max(Counter(file.parent for file in SOURCE).values()) <= 14


@pytest.mark.parametrize("module", ["search.fit.fitting", "studies.claims.comparison", "studies.commands.status"])
def test_fits_claims_and_status_need_neither_torch_nor_optuna(module):
    code = f"import sys, dropout_decay.{module}; print(*sys.modules)"
    assert not {"torch", "optuna"} & set(subprocess.check_output([sys.executable, "-c", code], text=True).split())


def test_schedules_import_without_torch():
    files = [file for file in (ROOT / "schedules").rglob("*.py") if file.parent != USES_TORCH_LATE]
    modules = [".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__") for file in files]
    modules += ["schedules.training.scheduler", "schedules.training.sampler"]
    code = f"import sys, {', '.join(f'dropout_decay.{module}' for module in modules)}; print(*sys.modules)"
    imported = set(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split())
    assert "dropout_decay.schedules.formula.terms" in imported
    assert not imported & set(BANNED["schedules"])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy to build from, since building litters its folder."""
    copy = tmp_path_factory.mktemp("source")
    for name in (*LAYERS, "dropout_decay"):
        shutil.copytree(ROOT / name, copy / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)
    for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.org commit -qm test"):
        subprocess.run(["git", *step.split()], cwd=copy, check=True)
    return copy


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source], check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_source_file_under_one_name(source, wheel):
    expected = {
        os.path.relpath(Path(folder, name), source)
        for folder, _, names in os.walk(source / "dropout_decay", followlinks=True)
        for name in names
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_runs_the_main_job_beside_a_users_own_model_and_data(source, wheel, tiny, tmp_path, origin):
    site, project = tmp_path / "site", tmp_path / "project"
    target = wheel if origin == "wheel" else f"git+{source.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", site, target], check=True)
    (project / "data").mkdir(parents=True)
    for name in ("model.py", "data/__init__.py"):
        (project / name).write_text("raise SystemExit('imported the wrong module')")

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=project, env=environment, text=True)

    assert python("-c", "import dropout_decay.model as m; print(m.__file__)").startswith(str(site))
    report = strict_json(python("-m", "dropout_decay", "calibrate", tiny, "--cache-dir", "cache", "--json"))
    assert (project / report["formula"]).is_file()
    assert len(report["comparisons"]) == 3

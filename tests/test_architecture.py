"""Rules about the source that import-linter cannot express."""

import ast
import re
import sys
from importlib.metadata import packages_distributions, requires

import pytest

from support import ROOT, run_python

PACKAGES = ["core", "tables", "transform", "models", "serving", "analysis", "pipeline", "api"]
SOURCES = {str(path.relative_to(ROOT)): path.read_text() for name in PACKAGES for path in (ROOT / name).rglob("*.py")}


@pytest.mark.parametrize(
    ("pattern", "allowed_prefixes"),
    [
        (r"""(==|!=|\bin) [(\[]?"(binary|regression)"|\bis (not )?(BINARY|REGRESSION)""", ("core/tasks.py",)),
        (r"widths\[|widths\.count|None in \S*widths|None, \S*widths", ("core/layout.py",)),
        (r"""isinstance\(.*GBFM|(==|!=) "gbfm"|"steps" (not )?in""", ("core/registry.py", "models/gbfm/")),
        (r"_flatten_layers|_keras_history|_inbound_nodes|\b_moments\b", ("models/keras_compat.py",)),
        (r"tensorflow\.(python|core\.function)|\.ATTRIBUTES", ("serving/tensorflow_compat.py",)),
    ],
    ids=["task names", "widths", "GBFM", "private Keras names", "private TensorFlow names"],
)
def test_a_concept_is_confined_to_its_module(pattern, allowed_prefixes):
    paths = [path for path, source in SOURCES.items() if re.search(pattern, source)]
    assert [path for path in paths if not path.startswith(allowed_prefixes)] == []


def test_every_imported_package_is_declared():
    def normalize_name(requirement):
        return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")

    nodes = [node for source in SOURCES.values() for node in ast.walk(ast.parse(source))]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    packages = {module.partition(".")[0] for module in modules} - {*sys.stdlib_module_names, "fmzoo"}
    declared, distributions = set(map(normalize_name, requires("fmzoo"))), packages_distributions()
    # Python 3.10 knows only the distributions that list their packages, so a package's own name counts too.
    distributions.setdefault("sklearn", ["scikit-learn"])
    undeclared = [
        name for name in packages if declared.isdisjoint(map(normalize_name, [name, *distributions.get(name, ())]))
    ]
    assert undeclared == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("paths", "forbidden_modules"),
    [
        (["tests/core", "tests/tables", "--co"], ["keras", "tensorflow"]),
        (["tests", "--ignore=tests/integration", "--co"], ["apache_beam", "tfx"]),
    ],
)
def test_unit_tests_need_no_framework(paths, forbidden_modules):
    script = (
        f"import sys, pytest; sys.modules.update(dict.fromkeys({forbidden_modules})); sys.exit(pytest.main({paths}))"
    )
    result = run_python("-c", script, cwd=ROOT)
    assert result.returncode == 0, result.stdout

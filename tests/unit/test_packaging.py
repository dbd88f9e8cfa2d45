import re
import subprocess
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import yaml

from tests.service import COMMAND

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def test_version_option_prints_the_project_version():
    output = subprocess.check_output([COMMAND, "--version"], text=True)
    assert output == f"warmfm {PROJECT['version']}\n"


def test_every_runtime_dependency_is_imported():
    directories = ("app", "kernels", "migrations")
    source = "\n".join(
        path.read_text() for directory in directories for path in (ROOT / directory).rglob("*.py")
    )
    modules = set(re.findall(r"^\s*(?:from|import) (\w+)", source, re.MULTILINE))
    distributions = packages_distributions()
    imported = {
        normalize_name(name) for module in modules for name in distributions.get(module, [])
    }
    assert set(map(normalize_name, PROJECT["dependencies"])) - imported == set()


def test_compose_postgres_has_shared_memory_and_terse_logs():
    postgres = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]["postgres"]
    assert postgres["shm_size"] == "1gb"
    assert {"log_error_verbosity=terse", "log_min_error_statement=panic"} < set(postgres["command"])

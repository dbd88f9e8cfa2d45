"""Extracts and runs the code blocks of the docs."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCUMENTED_URL = "http://127.0.0.1:8000"


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_shell_script(service, script, directory):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = service.env | {"PATH": path, "KEY": service.key, "no_proxy": "*"}
    script = script.replace(DOCUMENTED_URL, service.url)
    return subprocess.check_output(["sh", "-ec", script], env=env, cwd=directory, text=True)

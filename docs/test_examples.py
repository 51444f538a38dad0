"""Runs the Python blocks of each page, in order and in one namespace.

`MANYFIT_FIGURES=docs/images pytest docs` redraws the pictures that the examples save.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [
    page
    for page in [
        ROOT / "README.md",
        *sorted(ROOT.glob("docs/*.md")),
        *ROOT.glob("docs/recipes/*.md"),
    ]
    if "```python" in page.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_page(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)), "utf-8"
    )
    result = subprocess.run(
        [sys.executable, script],
        cwd=tmp_path,
        env=os.environ | {"MPLBACKEND": "agg", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    for picture in tmp_path.glob("*.png") if "MANYFIT_FIGURES" in os.environ else ():
        shutil.copy(picture, os.environ["MANYFIT_FIGURES"])
    # Where a page shows output, it is the real output.
    for shown in re.findall(r"```text\n(.*?)```", page.read_text("utf-8"), re.S):
        assert shown in result.stdout


def test_the_gpu_command_on_the_cpu(tmp_path):
    table = tmp_path / "table.md"
    command = [
        sys.executable,
        "-m",
        "benchmarks.gpu",
        "--skip-tests",
        "--scale=0.1",
        "--backend=numpy",
        f"--output={table}",
    ]
    subprocess.run(command, cwd=ROOT, check=True)
    assert "Geometric mean" in table.read_text("utf-8")

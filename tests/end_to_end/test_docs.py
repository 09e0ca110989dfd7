"""Runs every `sh` and `python` block of the README and the tutorials, in order, in one folder for each page."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import BIN, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_the_commands_of_a_page_work(page):
    shutil.copytree(ROOT / "data", "data")
    env = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PREFECT_SERVER_EPHEMERAL_ENABLED": "true"}
    for language, code in BLOCK.findall(page.read_text()):
        command = ["bash", "-euo", "pipefail", "-c", code] if language == "sh" else [BIN / "python", "-c", code]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        assert done.returncode == 0, code + done.stderr


def test_links_between_pages_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]
    assert [(page.name, link) for page, link in links if not Path(page.parent, link).exists()] == []

"""The manual's links lead somewhere, and the flags and names that it gives exist."""

import ast
import contextlib
import functools
import importlib.util
import io
import re
from pathlib import Path

import pytest

from launching import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = {
    "train": "decentsgd.training:run",
    "evaluate": "decentsgd.training.saved_model:main",
    "export": "decentsgd.training.exporting:main",
    "meet": "decentsgd.meet:main",
    "plan": "decentsgd.plan:main",
    "profile": "decentsgd.profile:main",
    "report": "decentsgd.reporting.command:main",
}
FLAG = r"(?<![\w-])--[a-zA-Z][\w-]*"
#: Those of launchers and other programs.
FOREIGN_FLAGS = {"--allow-run-as-root", "--bind-to", "--cpus-per-task", "--enable-mt", "--oversubscribe"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def exists(folder, link):
    path, _, anchor = link.partition("#")
    if not (target := folder / path).exists():
        return False
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE) if anchor else []
    return not anchor or anchor in [
        re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
    ]


def exported(module):
    """From the source, since importing the frameworks takes many seconds."""
    source = Path(importlib.util.find_spec(module).origin).read_text()
    return set(ast.literal_eval(re.search(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)[1]))


@functools.cache
def flags_of(command):
    module, main = COMMANDS[command].split(":")
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        getattr(importlib.import_module(module), main)(["--help"])
    return {"--help", *re.findall(FLAG, shown.getvalue())}


@each_page
def test_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!https://)([^)]+)\)", prose(page))
    links = [page.name + link if link.startswith("#") else link for link in links]
    assert [link for link in links if not exists(page.parent, link)] == []


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_cited_pages_and_scripts_exist():
    folders = ["decentsgd", "examples", "launch", "benchmarks", "scripts"]
    code = [path for folder in folders for path in (ROOT / folder).rglob("*")]
    code = [path for path in code if path.suffix in (".py", ".sh", ".sbatch", ".toml")]
    cited = {link for path in code for link in re.findall(r"\bdocs/[\w-]+\.md[#\w-]*", path.read_text())}
    script = rf"(?<![\w/])(?:{'|'.join(folders)}|tests)/[\w/-]+\.(?:py|sh|sbatch|toml)"
    cited |= {path for page in PAGES for path in re.findall(script, page.read_text())}
    assert cited and [link for link in cited if not exists(ROOT, link)] == []


@each_page
def test_commands_have_the_flags_that_they_are_given(page):
    text = re.sub(r"launch/(mpirun\.sh|[\w-]+\.sbatch)", "-m decentsgd.train", page.read_text())
    for command, rest in re.findall(r"-m decentsgd\.(\w+)([^\n`]*)", text.replace("\\\n", " ")):
        assert set(re.findall(FLAG, rest)) <= flags_of(command), f"{command}{rest}"


@each_page
def test_flags_in_the_text_belong_to_a_command(page):
    named = set(re.findall(rf"`({FLAG})", prose(page)))
    assert named.difference(FOREIGN_FLAGS, *map(flags_of, COMMANDS)) == set()


def test_the_public_names_are_exported():
    table = prose(ROOT / "docs/library.md").split("## Public names")[1].split("\n## ")[0]
    rows = re.findall(r"^\| \[?`(decentsgd[\w.]*)`.*?\| (.*) \|$", table, re.MULTILINE)
    promised = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    assert promised["decentsgd"] == exported("decentsgd")
    for module, names in promised.items():
        assert names <= exported(module), module

"""The manual's samples run, its commands parse, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest

from sb3_rac import RAC
from sb3_rac.__main__ import make_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def find_in_pages(pattern, flags=0):
    """Return one pytest parameter (page, matches) for each page that matches `pattern`."""
    matches = {page: re.findall(pattern, page.read_text(encoding="utf-8").replace("\\\n", " "), flags) for page in PAGES}
    assert any(matches.values()), f"no page matches {pattern}"
    return [pytest.param(page, found, id=page.name) for page, found in matches.items() if found]


@pytest.mark.parametrize(("page", "samples"), find_in_pages(r"```python\n(.*?)```", re.DOTALL))
def test_python_samples_run(page, samples, monkeypatch):
    namespace = {"__name__": "sample"}
    for name, method in (("learn", RAC.learn), ("learn_offline", RAC.learn_offline)):
        monkeypatch.setattr(
            RAC, name, lambda self, steps, *args, run=method, **kwargs: run(self, min(steps, 150), *args, **kwargs)
        )
    for sample in samples:
        if "import onnxruntime" in sample:
            pytest.importorskip("onnxruntime")
        exec(compile(sample, str(page), "exec"), namespace)
    assert namespace.keys() - {"__name__", "__builtins__"}, "the samples define nothing"


@pytest.mark.parametrize(("page", "commands"), find_in_pages(r"^python -m sb3_rac (.*)", re.MULTILINE))
def test_commands_parse(page, commands):
    for command in commands:
        assert make_parser().parse_args(shlex.split(command, comments=True)).command == command.split()[0]


@pytest.mark.parametrize(("page", "links"), find_in_pages(r"\]\((?!http)([^)#]+)"))
def test_links_resolve(page, links):
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize(("page", "languages"), find_in_pages(r"^ *```(\w+)", re.MULTILINE))
def test_code_blocks_use_known_languages(page, languages):
    """A sample marked `py` would never run."""
    assert set(languages) <= {"python", "sh", "yaml", "text", "math"}


def test_readme_links_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name}" not in readme] == []

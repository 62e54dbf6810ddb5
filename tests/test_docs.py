import doctest
import inspect
import re
from pathlib import Path

import pytest

import exprmix as em
from exprmix.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {page: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]}


@pytest.mark.parametrize("page", [page for page in PAGES if "```python" in PAGES[page]], ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)), {})


def test_links_lead_somewhere():
    links = [page.parent / link for page, text in PAGES.items() for link in re.findall(r"\]\(([^):#]+)[#)]", text)]
    assert links and [link for link in links if not link.exists()] == []


def test_every_picture_is_shown_and_small():
    pictures, text = sorted(ROOT.glob("docs/images/*")), "".join(PAGES.values())
    assert [path.name for path in pictures if f"images/{path.name})" not in text or path.stat().st_size > 100_000] == []


def test_the_tutorials_use_real_options():
    text = "".join(text for page, text in PAGES.items() if page.parent.name == "tutorials").replace("\\\n", "")
    commands = re.findall(r"```sh\nexprmix (\w+) (.*)", text)
    assert commands
    for name, arguments in commands:
        known = {spelling for option in main.commands[name].params for spelling in option.opts}
        assert {word for word in arguments.split() if word.startswith("-")} <= known


def test_the_reference_names_every_option_and_function():
    options = [max(option.opts, key=len) for command in main.commands.values() for option in command.params]
    names = [name for name in options if name.startswith("-")]
    names += [f"tl.{name}" for name in em.tl.__all__] + [
        f"pl.{name}" for name in em.pl.__all__ if "cluster" not in name
    ]
    names += [name for name in em.__all__ if callable(getattr(em, name))]
    assert [name for name in names if f"`{name}" not in PAGES[ROOT / "docs/reference.md"]] == []


PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (em, em.tl, em.pl, em.io, em.simulate)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name)) or name == "NBMixture"
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_describes_each_parameter_and_its_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(PUBLIC[name])
    described = set(re.findall(r"\w+", " ".join(re.findall(r"(?m)^([*\w, ]+)(?: : .*)?\n    ", text))))
    assert set(inspect.signature(PUBLIC[name]).parameters) <= described
    assert re.search(r"(?m)^(Returns|Yields|Writes|Attributes)\n-", text)
    for example in doctest.DocTestFinder().find(PUBLIC[name], globs=dict(vars(inspect.getmodule(PUBLIC[name])))):
        assert not doctest.DocTestRunner().run(example).failed

"""The manual names what the product has, and nothing else."""

import re

import click
import pytest

import gpu_share
from gpu_share._cli import main
from gpu_share._settings import variables
from support.manual.pages import PAGES, ROOT, command_lines, quoted, sections, tokens

CONTEXT = click.Context(main, **main.context_settings)
COMMANDS = {name: main.get_command(CONTEXT, name) for name in main.list_commands(CONTEXT)}
SETTINGS = {field.upper() for field in gpu_share.Settings.model_fields}


def options(words):
    return set(re.findall(r"--[a-z][a-z-]+", " ".join(words)))


def test_every_command_line_parses():
    lines = [line for page in PAGES for line in command_lines(page)]
    for name, *arguments in lines:
        COMMANDS[name].make_context(name, arguments, parent=CONTEXT)
    assert {line[0] for line in lines} >= {"run", "batch", "show", "set", "history", "profile", "compose"}


@pytest.mark.parametrize("name", COMMANDS)
def test_the_reference_has_a_commands_options_and_no_others(name):
    page = sections("docs/commands.md")
    real = options(
        word for parameter in COMMANDS[name].params for word in parameter.opts + parameter.secondary_opts
    )
    common = options(quoted(page["commands"]))
    assert options(quoted(page[name])) - common == real - common


def test_the_reference_lists_exactly_the_settings():
    page = (ROOT / "docs/settings.md").read_text()
    assert set(re.findall(r"^\| `([A-Z_]+)` \|", page, re.MULTILINE)) == SETTINGS


def test_every_variable_is_a_setting_or_is_ignored():
    text = "".join(page.read_text() for page in PAGES)
    named = dict.fromkeys(re.findall(r"\bGPU_SHARE_\w+", text), "1")
    heeded = {name.removeprefix("GPU_SHARE_").split("__")[0] for name, _, _ in variables.read((), named)}
    assert heeded
    assert heeded <= SETTINGS


def test_every_public_name_is_described():
    described = {text.split("(")[0] for text in quoted(sections("docs/python.md")["names"])}
    assert set(gpu_share.__all__) <= described


def test_links_and_anchors_resolve():
    anchors, broken = {page: sections(page) for page in PAGES}, []
    for page in PAGES:
        for link in (token.attrs["href"] for token in tokens(page) if token.type == "link_open"):
            path, _, anchor = link.partition("#")
            target = (page.parent / path).resolve() if path else page
            if "://" not in link and not (target.exists() and (not anchor or anchor in anchors[target])):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def linked_from(page):
    links = (token.attrs["href"] for token in tokens(page) if token.type == "link_open")
    return {(ROOT / page).parent / link for link in links}


def test_the_readme_leads_to_every_page():
    assert {ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")} <= linked_from("README.md")


def test_the_index_leads_to_every_other_page():
    assert set((ROOT / "docs").glob("*.md")) - linked_from("docs/index.md") == {ROOT / "docs/index.md"}


def test_the_changelog_begins_with_this_version():
    version = re.search(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.MULTILINE)[1]
    assert re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version

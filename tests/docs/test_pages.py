"""What can be told by reading: no example goes unrun, links lead somewhere, params have a place."""

import re

import pytest
import yaml

from plait.task import load_algorithms
from plait_cli.results import render
from tests.docs.elsewhere import ELSEWHERE, to_follow
from tests.docs.pages import PAGES, blocks_of, headings_in, is_as_shown, text_of, without_blocks
from tests.support.command import PENGUINS, ROOT
from tests.support.patients import runner


def never_run(blocks):
    commands = [block.text if block.kind == "commands" else "" for block in blocks]
    return [
        str(block)
        for at, block in enumerate(blocks)
        if block.kind is None or (block.file and block.file not in "".join(commands[at:]))
    ]


def links_on(page):
    """Each link within the repository, as the path that it leads to and its anchor."""
    targets = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_blocks(text_of(page)))
    here = ROOT / page
    return [((here.parent / path).resolve() if path else here, at) for path, at in targets]


def anchors_in(path):
    headings = headings_in(path.read_text())
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_listed_with_a_reason(page):
    assert never_run(to_follow(page)) == []


@pytest.mark.parametrize(
    "block",
    ["```toml\na = 1\n```", "```yaml\na: 1\n```", "```python\n# a.py\n```", "```text\n1\n```"],
)
def test_a_new_block_that_nothing_would_run_is_noticed(block):
    page = "docs/groups.md"
    assert len(never_run(to_follow(page, f"{text_of(page)}\n{block}\n"))) == 1


@pytest.mark.parametrize("page", ELSEWHERE)
def test_each_listed_block_is_there_once_and_so_is_the_test_that_it_names(page):
    for start, reason in ELSEWHERE[page].items():
        assert sum(block.text.startswith(start) for block in blocks_of(page)) == 1, start
        assert all((ROOT / test).exists() for test in re.findall(r"tests/\S+\.py", reason)), reason


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in links_on(page):
        assert path.exists()
        assert not anchor or anchor in anchors_in(path), path


def test_the_readme_leads_to_every_page():
    linked = {path for path, _ in links_on("README.md")}
    assert [page for page in PAGES if ROOT.resolve() / page not in linked] == ["README.md"]


def test_the_readme_shows_what_the_demo_prints(redis_url):
    [demo] = [block for block in blocks_of("README.md") if block.text.startswith("make demo")]
    job = yaml.safe_load((PENGUINS / "job.yaml").read_text())
    parts = job["dataset"]["parts"]
    files, sites = [PENGUINS / part["path"] for part in parts], [part["site"] for part in parts]
    fit = runner(redis_url)(job["algorithm"], job["params"], files, sites=sites)
    assert is_as_shown(render(job["algorithm"], fit), demo.shown)


@pytest.mark.parametrize("name", ["patients.yaml", "table1.yaml", "curves.yaml", "cox.yaml"])
def test_the_studys_page_has_the_examples_files(name):
    [block] = [block for block in blocks_of("docs/study.md") if block.file == name]
    assert yaml.safe_load(block.text) == yaml.safe_load(
        (ROOT / "examples/study" / name).read_text()
    )


def test_each_algorithm_has_a_page_that_names_all_its_params():
    rows = re.findall(r"^\| \[`(\w+)`\]\(([^)#]+)", text_of("docs/algorithms.md"), re.MULTILINE)
    built_in = {name: each for name, each in load_algorithms().items() if each.builtin}
    assert sorted(name for name, _ in rows) == sorted(built_in)
    for name, page in rows:
        named = re.findall(r"`(\w+)[`:]", without_blocks(text_of(f"docs/{page}")))
        assert set(built_in[name].params.model_fields) - set(named) == set(), name

"""The docs' Python snippets run as they stand, and their links lead somewhere."""

import re
from pathlib import Path

import pytest

import bitlathe as bl
from support.tiny_llama import byte_tokenizer, tiny_llama

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def text_of(page):
    return page.read_text(encoding="utf-8")


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if HUB_NAME in text_of(page):  # a folder of that name stands in for the download
        tiny_llama(max_position_embeddings=4096).save_pretrained(HUB_NAME)
        byte_tokenizer().save_pretrained(HUB_NAME)
    program = compile("\n".join(snippets(page)), str(page), "exec")
    assert bl.explain(exec, program, {}), "no bitlathe operator ran"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)

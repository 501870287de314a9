"""The docs' Python snippets run as they stand, and their links lead somewhere."""

import re

import pytest

import bitlathe as bl
from support.manual import ON_TWO_RANKS, PAGES, RECIPES, program_of, text_of
from support.tiny_llama import byte_tokenizer, tiny_llama

WITH_SNIPPETS = [page for page in PAGES if program_of(page) and page not in (ON_TWO_RANKS, RECIPES)]
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", WITH_SNIPPETS, ids=lambda p: p.name)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if HUB_NAME in text_of(page):  # a folder of that name stands in for the download
        tiny_llama(max_position_embeddings=4096).save_pretrained(HUB_NAME)
        byte_tokenizer().save_pretrained(HUB_NAME)
    program = compile(program_of(page), str(page), "exec")
    assert bl.explain(exec, program, {}), "no bitlathe operator ran"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)

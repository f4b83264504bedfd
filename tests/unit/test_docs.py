"""The docs against the product: their tables, links, commands and examples."""

import argparse
import importlib
import re
import shlex
from dataclasses import fields, is_dataclass, replace
from pathlib import Path

import pytest
from helpers import blocks

import sameloss
from sameloss import Data, Generate, Layout, Model, Optimizer, Phase, Recipe, Save, Train
from sameloss.common.models.published import CONFIGS
from sameloss.suite.backend import FRAMEWORKS, backend_for
from sameloss.suite.run import catalogue
from sameloss.suite.selftest.apis import APIS

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])}
SCENARIOS, COMMANDS = (PAGES[ROOT / f"docs/{name}.md"] for name in ("scenarios", "commands"))
ROOMY = Recipe(data=Data(batch=48), optimizer=Optimizer(decay_vectors=True)).with_model(layers=6)


def features():
    def phase(layout=Layout(), action=Train(1), **changes):  # noqa: B008
        return Phase(layout, replace(ROOMY, **changes), [action])

    yield "tensor, pipeline and data parallelism together", phase(Layout(2, 2, 2))
    for backend in map(backend_for, FRAMEWORKS):
        for name in backend.schedules:
            few = {"data": Data(6, 6)} if name.endswith(("fthenb", "balanced")) else {}
            yield f"schedule `{name}`", phase(Layout(pp=3, schedule=name), **few)
        for name, sharding in backend.shardings.items():
            yield f"sharding `{name}`", phase(Layout(dp=4, sharding=name))
            if "pp" in sharding.combines:
                yield f"sharding `{name}` in a pipeline", phase(Layout(1, 2, 4, sharding=name))
    for name in ("bf16", "fp16"):
        yield f"precision `{name}`", phase(precision=name)
    for name in ("tensorwise", "rowwise"):
        yield f"float8, with `{name}` scales", phase(float8=name)
    yield "AdamW with 8-bit state", phase(optimizer=Optimizer(state_bits=8))
    for name in ("foreach", "fused"):
        adam = Optimizer("adam", implementation=name)
        yield f"optimizer implementation `{name}`, of Adam", phase(optimizer=adam)
    experts, heads = (
        replace(ROOMY.model, **c) for c in ({"family": "moe"}, {"attention_dropout": True})
    )
    yield (
        "expert parallelism, alone and with TP, a pipeline and sharding",
        phase(Layout(2, 2, 4, ep=2), model=experts),
    )
    yield "sequence parallelism", phase(Layout(2, sp=True))
    yield "vocabulary-parallel loss", phase(Layout(2), loss_parallel=True)
    yield "context parallelism", phase(Layout(cp=2))
    uneven, packed = (Data(48, 48, **{name: True}) for name in ("uneven_labels", "packed"))
    yield (
        "ignored labels in uneven numbers, on every axis",
        phase(Layout(2, 2, 2, cp=2), data=uneven),
    )
    yield "packed documents", phase(Layout(2, 2, 2), data=packed)
    yield "packed documents under context parallelism", phase(Layout(cp=2), data=packed)
    yield "random-state tracker under tensor parallelism", phase(Layout(2), model=heads)
    yield "auto-parallel: TP, DP and sharding stages 1 to 3", phase(Layout(2, 1, 2, auto=True))
    tuned = replace(ROOMY.model, lora=2, tied=False)
    yield "LoRA, freezing, thawing and an untied head", phase(model=tuned, trained=["*.lora_*"])
    yield "an average of the weights", phase(average=0.9)
    yield "Muon", phase(optimizer=Optimizer("muon"))
    yield "`torch.compile`, `to_static`", phase(compile=True)
    yield "export to Hugging Face safetensors", phase(action=Save(huggingface=True))
    yield "the framework's own data loader, with workers", phase(data=Data(48, 48, workers=2))
    yield "recomputation", phase(recompute=True)
    yield "LAMB under tensor parallelism", phase(Layout(2), optimizer=Optimizer("lamb"))
    yield "background save", phase(action=Save(background=True))
    yield "generation, without a pipeline", phase(Layout(2), Generate())
    for where, layout in {
        " under tensor parallelism": Layout(tp=2),
        ", sharded by `fsdp2`": Layout(dp=2, sharding="fsdp2"),
        ", sharded by `stage1`": Layout(dp=2, sharding="stage1"),
        " in a pipeline": Layout(pp=2),
        " under expert parallelism": Layout(dp=2, ep=2),
    }.items():
        yield f"a library's model{where}", phase(layout, model=Model.from_config(CONFIGS[-1]))


def test_the_feature_table_is_what_the_backends_declare():
    rows = re.findall(
        r"^\| (.+?) \| ((?:(?:yes|no|ours|workaround) \| ?){4})$", SCENARIOS, re.MULTILINE
    )
    columns = [(backend_for(name), device) for name in FRAMEWORKS for device in ("cpu", "gpu")]
    assert {row: [cell == "no" for cell in re.findall(r"\w+", cells)] for row, cells in rows} == {
        feature: [bool(backend.obstacle(phase, device)) for backend, device in columns]
        for feature, phase in features()
    }


def test_the_audit_table_is_what_the_selftest_plants():
    rows = re.findall(
        r"^\| `([\w.]+)` \| ([\w ]+) \| `(.+)` \|$", PAGES[ROOT / "docs/audit.md"], re.M
    )
    assert rows == [
        (
            re.sub(r".*:(?=\w+\.)", "", api.target).replace(":", "."),
            api.how.replace("_", " "),
            re.sub(r"\.Test\w+", "", api.case),
        )
        for apis in APIS.values()
        for api in apis
    ]


def test_the_files_that_the_docs_name_exist():
    source = [
        str(path) for top in ("common", "suite", "*_cases") for path in ROOT.glob(f"{top}/**/*")
    ]
    for name in ("architecture", "extending"):
        for named in re.findall(r"`([a-z_/]+(?:\.py|/))`", PAGES[ROOT / f"docs/{name}.md"]):
            ending = "/" + named.rstrip("/")
            assert (ROOT / named).exists() or any(p.endswith(ending) for p in source), named


def test_every_family_of_cases_is_described():
    families = {case.id.split(".")[1] for case in catalogue.all_cases()}
    assert set(re.findall(r"^\| `(test_\w+)`", SCENARIOS, re.MULTILINE)) == families


@pytest.mark.parametrize("name", sameloss.__all__)
def test_the_public_api_is_listed_with_its_fields_in_order(name):
    value = getattr(sameloss, name)
    arguments = (
        f"({', '.join(field.name for field in fields(value))})" if is_dataclass(value) else ""
    )
    assert f"`{name}{arguments}" in COMMANDS


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        linked = (page.parent / target).resolve() if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[linked], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
    assert page.name == "README.md" or f"({page.relative_to(ROOT)})" in PAGES[ROOT / "README.md"]


def test_every_command_that_is_shown_parses_and_finds_its_cases():
    shown = [
        re.split(r" +#| [>|] ", line)[0]
        for text in PAGES.values()
        for block in blocks(text, "(?:sh|console)")
        for line in re.findall(r"^(?:\$ )?sameloss (.*)", block.replace("\\\n", " "), re.MULTILINE)
        if "$" not in line
    ]
    assert len(shown) > 10
    for name, *words in map(shlex.split, shown):
        parser = argparse.ArgumentParser()
        importlib.import_module(f"sameloss.suite.cli.{name}").configure(parser)
        arguments = parser.parse_args(words)
        if name == "run":
            assert catalogue.select(arguments.patterns), words

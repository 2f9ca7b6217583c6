"""`finetune` on tiny models. What it saves is loaded and scored with transformers alone."""

import json
import shutil

import peft
import pytest
import safetensors.torch
import torch
import transformers
from PIL import Image

from plait import testing
from plait.algorithms.finetune import finetune
from plait.errors import DataError, InputError, PolicyError
from plait.policy import GUARDED, OPEN
from tests.security.test_gate import GATE, past_the_gate, senders  # noqa: F401
from tests.support import tiny_models

pytestmark = [pytest.mark.torch, pytest.mark.smoke]

ALLOWED = GUARDED.model_copy(update={"algorithms": ("finetune",)})
MODELS = {"text_classification": "bert", "causal_lm": "gpt", "image_classification": "vit"}
LOADERS = {
    "text_classification": transformers.AutoModelForSequenceClassification,
    "causal_lm": transformers.AutoModelForCausalLM,
    "image_classification": transformers.AutoModelForImageClassification,
}
QUICK = {"rounds": 2, "local_steps": 1}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    tiny_models.save_models(folder)
    tiny_models.save_data(folder)
    return folder


@pytest.fixture
def own(data, tmp_path):
    """A copy to damage."""
    return shutil.copytree(data, tmp_path / "data")


def run(folder, task="text_classification", policy=OPEN, fail_at=None, parts=None, **params):
    has_images = task == "image_classification"
    names = [f"images{site}" if has_images else f"notes{site}.jsonl" for site in range(3)]
    params = {"model": MODELS[task], "task": task, "batch_size": 8} | params
    options = {"read": {"format": "files"} if has_images else {}, "policy": policy}
    parts = parts or [folder / name for name in names]
    return testing.run(finetune, params, parts, fail_at=fail_at, **options)


def saved(result, folder):
    for name, content in result.artifacts.items():
        (folder / name).write_bytes(content)
    return folder


@torch.no_grad()
def accuracy(model, folder, task, data):
    if task == "image_classification":
        paths = sorted(data.glob("images*/*/*"))
        processor = transformers.AutoImageProcessor.from_pretrained(folder)
        batch = processor([Image.open(p).convert("RGB") for p in paths], return_tensors="pt")
        labels = [path.parent.name for path in paths]
    else:
        notes = [note for site in range(3) for note in tiny_models.notes(site)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        batch = tokenizer([note["text"] for note in notes], padding=True, return_tensors="pt")
        labels = [note["label"] for note in notes]
    chosen = [model.config.id2label[at] for at in model(**batch).logits.argmax(1).tolist()]
    return sum(map(str.__eq__, chosen, labels)) / len(labels)


@pytest.mark.parametrize("lora", [pytest.param(False, marks=pytest.mark.exhaustive), 4])
@pytest.mark.parametrize("task", ["text_classification", "image_classification"])
def test_a_classifier_learns_at_guarded_sites_and_from_pretrained_loads_it(
    data, tmp_path, task, lora
):
    result = run(data, task, ALLOWED, lora=lora, rounds=12, local_steps=3, learning_rate=0.01)

    assert result.sums == "secure"
    assert [entry["round"] for entry in result["history"]] == list(range(1, 13))
    assert result["validation_rows"] == 30
    assert result["validation"]["accuracy"] == result["history"][-1]["validation_accuracy"] > 0.9
    model = LOADERS[task].from_pretrained(folder := saved(result, tmp_path))
    assert list(model.config.id2label.values()) == result["classes"]
    assert accuracy(model, folder, task, data) > 0.9
    if lora:
        base = LOADERS[task].from_pretrained(data / MODELS[task], id2label=model.config.id2label)
        adapted = peft.PeftModel.from_pretrained(base, folder)
        assert accuracy(adapted, folder, task, data) == accuracy(model, folder, task, data)


@pytest.mark.parametrize("lora", [False, True])
def test_a_language_models_pooled_loss_is_that_of_the_saved_model(own, tmp_path, monkeypatch, lora):
    """Each site repeats one text, so it is known which texts are kept for validation."""
    texts, counts = ["the patient has a rash", "cough and wheeze", "a pulse"], [10, 20, 40]
    for site, (text, count) in enumerate(zip(texts, counts, strict=True)):
        (own / f"notes{site}.jsonl").write_text(f"{json.dumps({'text': text})}\n" * count)

    result = run(own, "causal_lm", lora=lora, rounds=4, local_steps=3, learning_rate=0.01)

    monkeypatch.chdir(own)  # An adapter names its base model as the job did.
    model = LOADERS["causal_lm"].from_pretrained(folder := saved(result, tmp_path))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = [tokenizer(f"{text}[END]", return_tensors="pt").input_ids for text in texts]
    tokens = [(each.shape[1] - 1) * count / 10 for each, count in zip(ids, counts, strict=True)]
    losses = [model(each, labels=each).loss.item() for each in ids]
    expected = sum(map(float.__mul__, losses, tokens)) / sum(tokens)
    assert result["validation"]["loss"] == pytest.approx(expected, rel=1e-5)
    assert expected < 0.9 * result["history"][0]["validation_loss"]
    assert ("model.safetensors" in result.artifacts) == (not lora)


@pytest.mark.parametrize(
    "params",
    [
        {"lora": {"r": 2, "dropout": 0.1}, "strategy": "diloco"},
        {"task": "causal_lm", "strategy": "fedprox", "compress": True},
        {"task": "image_classification"},
    ],
    ids=str,
)
def test_a_failure_changes_no_byte(data, params):
    calm, broken = (
        run(data, policy=ALLOWED, fail_at=at, rounds=3, local_steps=2, **params) for at in (None, 2)
    )
    assert (broken.document, broken.artifacts) == (calm.document, calm.artifacts)


def test_a_table_trains_as_its_json_lines_do(data):
    tables = [list(tiny_models.notes(site)) for site in range(3)]
    in_memory = run(data, parts=tables, model=str(data / "bert"), **QUICK)
    assert in_memory["history"] == run(data, **QUICK)["history"]


@pytest.mark.parametrize("task", MODELS)
def test_every_message_passes_the_gate(data, senders, task):  # noqa: F811
    run(data, task, ALLOWED, **QUICK)
    assert (past_the_gate(senders), GATE in senders) == (set(), True)


def test_guarded_runs_it_only_by_name(data):
    with pytest.raises(PolicyError, match=r"`algorithms`.*memorise.*'finetune' by name"):
        run(data, policy=GUARDED)


def test_under_a_unit_the_people_kept_for_validation_are_counted_exactly(own):
    """A few people have many notes, so some ten notes could all be one person's."""
    people = [*range(30), *[30] * 25, *[31] * 25]
    notes = zip(tiny_models.notes(0, 80), people, strict=True)
    lines = (f"{json.dumps(note | {'patient': patient})}\n" for note, patient in notes)
    (own / "notes0.jsonl").write_text("".join(lines))
    policy = ALLOWED.model_copy(update={"unit": "patient"})

    result = run(own, policy=policy, parts=[own / "notes0.jsonl"], **QUICK)

    assert result["validation_rows"] in (10, 34, 58)


def resumed(data, monkeypatch, changes, **first):
    """The result of a job whose params change after its first round."""
    params = {"model": "bert", "task": "text_classification", **QUICK, **first}
    write = testing._MemoryHost.write_checkpoint

    def write_and_change(host, step):
        params.update(changes)
        return write(host, step)

    monkeypatch.setattr(testing._MemoryHost, "write_checkpoint", write_and_change)
    return testing.run(finetune, params, [data / "notes0.jsonl"], fail_at=1)


@pytest.mark.parametrize(("first", "then"), [("diloco", "fedavg"), ("fedavg", "diloco")])
def test_a_resume_may_change_the_strategy(data, monkeypatch, first, then):
    result = resumed(data, monkeypatch, {"strategy": then}, strategy=first)
    assert (len(result["history"]), result["warnings"]) == (2, [])


def test_a_resume_with_other_rows_warns_that_validation_may_flatter(data, monkeypatch):
    [warning] = resumed(data, monkeypatch, {"where": "not starts_with(text, 'rash')"})["warnings"]
    assert "a resume changed `where`" in warning


def test_the_policys_files_cover_the_model(data):
    with pytest.raises(PolicyError, match=r"`files`: 'bert/config\.json'"):
        run(data, policy=ALLOWED.model_copy(update={"files": ("*.jsonl",)}))


def test_sites_with_other_base_weights_are_refused(data, own):
    weights = safetensors.torch.load_file(own / "bert/model.safetensors")
    weights["pooler.dense.bias"] = weights["pooler.dense.bias"] + 1e-6
    safetensors.torch.save_file(weights, own / "bert/model.safetensors")
    with pytest.raises(InputError, match=r"'site0' and 'site1' do not .* model\.safetensors"):
        run(data, parts=[data / "notes0.jsonl", own / "notes1.jsonl"])


def pickle_the_weights(folder):
    torch.save(
        safetensors.torch.load_file(folder / "model.safetensors"), folder / "pytorch_model.bin"
    )
    (folder / "model.safetensors").unlink()


def index_a_pickle(folder):
    shutil.copy(folder / "model.safetensors", folder / "model-1.safetensors")
    pickle_the_weights(folder)
    index = {"metadata": {}, "weight_map": {"a": str(folder / "pytorch_model.bin")}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def configure(**settings):
    def change(folder):
        (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | settings))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (pickle_the_weights, "has no model.safetensors"),
        (index_a_pickle, "names other files"),
        (configure(model_type="own", auto_map={"AutoConfig": "custom.Config"}), "custom code"),
        (configure(attn_implementation="flash_attention_2"), "could load code"),
        (configure(num_hidden_layers=2), "do not fit its config"),
        (lambda folder: (folder / "model.safetensors").write_text("cut"), "cannot use 'bert'"),
        (lambda folder: [p.unlink() for p in folder.glob("tokenizer*")], "no tokenizer"),
    ],
)
def test_only_whole_safetensors_are_loaded_and_no_code(own, damage, message):
    damage(own / "bert")
    with pytest.raises(InputError, match=message):
        run(own, parts=[own / "notes0.jsonl"])
    assert not (own / "bert/ran").exists()


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"model": "../elsewhere"}, "outside the data folder"),
        ({"model": "no such/model/here"}, "no folder .* no name of a model"),
        ({"model": "bert", "task": "causal_lm"}, "'bert'"),
        ({"model": "vit"}, "cannot use 'vit' for text_classification"),
        ({"text": "txet"}, "did you mean 'text'"),
        ({"where": "label == 'lung'"}, "fewer than 2 classes"),
        ({"learning_rate": 1e30}, r"not finite at site 'site\d' in round 1"),
    ],
)
def test_a_mistake_is_named(data, params, message):
    with pytest.raises(InputError, match=message):
        run(data, **params)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"text": "Quixotic', "not a JSON object"),
        ('{"label": "lung"}', "'text' is missing"),
        ('{"text": "Quixotic"}', "'label' is missing"),
    ],
)
def test_a_damaged_line_is_named_by_its_place(own, line, problem):
    with (own / "notes1.jsonl").open("a") as file:
        print(line, file=file)
    with pytest.raises(
        DataError, match=f"site 'site1', notes1.jsonl, line 41: {problem}"
    ) as caught:
        run(own, policy=ALLOWED)
    assert "Quixotic" not in str(caught.value)


@pytest.mark.parametrize("name", ["0.JPG", "1.png"])
def test_a_damaged_image_is_named_by_its_place(own, name):
    path = own / "images2/green" / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DataError, match=f"site 'site2', images2/green/{name}: not an image"):
        run(own, "image_classification", ALLOWED, **QUICK, batch_size=24)

"""What was saved loads by its path, with each tensor's type and the same outputs."""

import peft
import pytest
import torch
import transformers
from torch import nn
from typer.testing import CliRunner

import bitlathe as bl
from bitlathe.cli import app
from bitlathe.models.checkpoints.folders import weight_files
from bitlathe.models.checkpoints.tensor_files import stored_in
from tiny_models import TOKENS, causal_model, denoised, dit, formats, same_state


def types(model):
    return {k: v.dtype for k, v in (*model.named_parameters(), *model.named_buffers())}


def logits(model):
    return model(TOKENS).logits


def test_t5_keeps_its_float32_layers_in_float16(tmp_path):
    kind = transformers.T5ForConditionalGeneration
    config = transformers.T5Config(vocab_size=128, d_model=64, d_ff=96, num_layers=1, num_heads=1)
    kind(config).save_pretrained(tmp_path / "float")
    model = bl.quantize(kind.from_pretrained(tmp_path / "float", dtype=torch.float16))
    assert set(types(model).values()) == {torch.float16, torch.float32}
    bl.save(model, tmp_path / "half")
    bl.save(bl.quantize(kind.from_pretrained(tmp_path / "float")), tmp_path / "single")
    for loaded in (
        bl.load(tmp_path / "half"),
        kind.from_pretrained(tmp_path / "half"),
        bl.load(tmp_path / "single", dtype=torch.float16),
        kind.from_pretrained(tmp_path / "single", dtype=torch.float16),
    ):
        assert types(loaded) == types(model)


@pytest.mark.parametrize(("make", "run"), [(causal_model, logits), (dit, denoised)])
def test_a_cast_model_comes_back_as_it_was(make, run, tmp_path):
    model = bl.quantize(make()).to(torch.bfloat16)
    bl.save(model, tmp_path)
    loaded = bl.load(tmp_path)
    assert types(loaded) == types(model)
    assert torch.equal(run(loaded), run(model))
    assert set(types(bl.load(tmp_path, dtype=torch.float32)).values()) == {torch.float32}


def test_mixed_types_are_kept(tmp_path):
    model = bl.quantize(causal_model()).half()
    model.model.norm.float()
    model.lm_head.float()
    bl.save(model, tmp_path)
    for load in (bl.load, transformers.AutoModelForCausalLM.from_pretrained):
        assert types(load(tmp_path)) == types(model)


def test_a_given_model_is_in_eval_mode_and_can_be_cast(tmp_path):
    def make():
        return nn.Sequential(nn.Linear(64, 64), nn.Dropout(), nn.BatchNorm1d(64))

    bl.save(bl.quantize(make()), tmp_path)
    loaded = bl.load(tmp_path, model=make(), dtype=torch.bfloat16)
    assert not any(module.training for module in loaded.modules())
    assert set(types(loaded).values()) == {torch.bfloat16, torch.int64}
    with pytest.raises(TypeError, match="float types"):
        bl.load(tmp_path, model=make(), dtype="int8")


def test_a_hub_name(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--somebody--tiny", "0" * 40
    bl.save(model := bl.quantize(causal_model()), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert same_state(bl.load("somebody/tiny"), model)
    with pytest.raises(FileNotFoundError, match="somebody/else is not a folder"):
        bl.load("somebody/else")


def lora(**options):
    return peft.LoraConfig(r=4, init_lora_weights=False, **options)


def wrapped_with_two_adapters():
    base = bl.quantize(causal_model(tie_word_embeddings=True).bfloat16(), "int4")
    model = peft.get_peft_model(base, lora(target_modules="all-linear", task_type="CAUSAL_LM"))
    model.add_adapter("second", lora(target_modules=["q_proj"], use_dora=True))
    model.set_adapter("second")
    return model


def with_an_adapter_put_in(make, target):
    model = bl.quantize(make())
    if hasattr(model, "add_adapter"):
        model.add_adapter(lora(target_modules=[target]))
    else:
        peft.inject_adapter_in_model(lora(target_modules=[target]), model)
    return model


@pytest.mark.parametrize(
    ("make", "run"),
    [
        (wrapped_with_two_adapters, logits),
        (lambda: with_an_adapter_put_in(causal_model, "v_proj"), logits),
        (lambda: with_an_adapter_put_in(dit, "to_v"), denoised),
    ],
    ids=["PeftModel", "transformers", "diffusers"],
)
def test_adapters_are_saved_with_their_base(make, run, tmp_path):
    model = make().eval()
    bl.save(model, tmp_path)
    for loaded in (bl.load(tmp_path), bl.load(tmp_path, model=make())):
        assert type(loaded) is type(model)
        assert types(loaded) == types(model)
        assert torch.equal(run(loaded), run(model))


@pytest.fixture
def make_sentence_model(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer import modules

    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 96}
    config = transformers.BertConfig(vocab_size=32, hidden_size=64, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "bert")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "boat"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "bert")

    def make():
        first = modules.Transformer(str(tmp_path / "bert"))
        rest = modules.Pooling(64, "cls"), modules.Dense(64, 32)
        return library.SentenceTransformer(modules=[first, *rest], device="cpu")

    return make


def test_a_sentence_model_with_a_projection(make_sentence_model, tmp_path):
    model = bl.quantize(make_sentence_model())
    assert list(formats(model).values()).count("int8") > 6
    bl.save(model, tmp_path / "ours")
    model.save_pretrained(str(tmp_path / "theirs"), create_model_card=False)
    for loaded in (
        bl.load(tmp_path / "ours"),
        bl.load(tmp_path / "ours", model=make_sentence_model()),
        type(model)(str(tmp_path / "ours"), device="cpu"),
        type(model)(str(tmp_path / "theirs"), device="cpu"),
    ):
        assert (loaded.encode(["a boat"]) == model.encode(["a boat"])).all()


def test_a_sentence_model_that_its_library_cannot_read_says_so(make_sentence_model, tmp_path):
    model = bl.quantize(make_sentence_model(), layers={"2": "int8"})
    with pytest.raises(ValueError, match="leave the others in float"):
        model.save_pretrained(str(tmp_path / "theirs"))
    with pytest.warns(UserWarning, match="model="):
        bl.save(model, tmp_path / "ours")
    assert same_state(bl.load(tmp_path / "ours", model=make_sentence_model()), model)
    bl.dequantize(model).save_pretrained(str(tmp_path / "float"), create_model_card=False)


def streamed(model, folder):
    model.save_pretrained(folder.with_name("float"))
    arguments = ["quantize", str(folder.with_name("float")), "-o", str(folder), "--no-compare"]
    assert CliRunner().invoke(app, arguments).exit_code == 0


@pytest.mark.parametrize("make", [causal_model, dit])
@pytest.mark.parametrize(
    "write",
    [
        lambda model, folder: bl.save(bl.quantize(model), folder),
        lambda model, folder: bl.quantize(model).save_pretrained(folder, max_shard_size="30KB"),
        streamed,
    ],
    ids=["save", "save_pretrained", "command line"],
)
def test_every_way_of_writing_leaves_checksums(make, write, tmp_path):
    write(model := make(), folder := tmp_path / "saved")
    stored = stored_in(*weight_files(folder)).values()
    for dtype in (torch.float32, torch.uint8):
        tensor = next(tensor for tensor in stored if tensor.dtype == dtype)
        whole = tensor.file.read_bytes()
        damaged = bytearray(whole)
        damaged[tensor.start + tensor.nbytes // 2] ^= 1
        tensor.file.write_bytes(damaged)
        for load in (bl.load, type(model).from_pretrained):
            with pytest.raises(ValueError, match=f"{tensor.name}.*checksum"):
                load(folder)
        tensor.file.write_bytes(whole)

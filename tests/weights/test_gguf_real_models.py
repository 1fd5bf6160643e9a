"""Published models give in llama.cpp the token ids and the logits that they do in transformers."""

import pytest
import transformers

import gguf_models as models
import llama_cpp
import tiny_tokenizers
import weightsmith as ws

pytestmark = [
    pytest.mark.hub,
    pytest.mark.filterwarnings("ignore::weightsmith.diagnostics.errors.WeightsmithNote"),
]


@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-4.0-350m"]
)
def test_token_ids_and_logits(name, tmp_path):
    path = ws.load(name).save(tmp_path / "model.gguf", quantize="F32", fsync=False)
    # This class follows tokenizer.json, where GPT2Tokenizer would put its own rules in.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    texts = [*tiny_tokenizers.TEXTS, prompt]
    ids = tokenizer(texts)["input_ids"]
    assert llama_cpp.token_ids(path, texts) == ids
    expected = models.logits(models.loaded(name), ids[-1])
    assert models.error(llama_cpp.logits(path, ids[-1]), expected) < 1e-3

    original, read = ws.load(name), ws.load(path)
    assert read.keys() == original.keys()
    name = "model.layers.1.self_attn.k_proj.weight"
    assert (read[name].numpy() == original[name].numpy()).all()
    path.unlink()

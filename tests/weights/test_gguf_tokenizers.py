"""llama.cpp splits texts as transformers does, and a GGUF file gives its tokenizer back."""

import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import tokenizers
import transformers
from huggingface_hub import snapshot_download
from hypothesis import given
from hypothesis import strategies as st

import chatting
import llama_cpp
import tiny_tokenizers
import weightsmith as ws
from tiny_tokenizers import EOS, KINDS, ROWS
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.gguf.container import header
from weightsmith.weights.gguf.tokenizer import tokenizer_metadata
from weightsmith.weights.gguf.tokenizer_files import tokenizer_files

_CHANCE = random.Random(0)
_WHOLE = "".join(tiny_tokenizers.TEXTS)
_STARTS = [_CHANCE.choices(range(len(_WHOLE)), k=6) for _ in range(150)]
PLAIN = [
    *tiny_tokenizers.TEXTS,
    *("", " ", " a", "\n", " " * 40 + "x"),
    *("".join(_WHOLE[at : at + 5] for at in starts) for starts in _STARTS),
]
CHATS = ["<s><|im_start|>user\nHi there<|im_end|>\n<|im_start|> a<think>b </s>", "a<unk> <s"]
TEXTS = PLAIN + CHATS


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.suffix in (".json", ".jinja", ".model")]
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The files of each kind of tokenizer."""
    return {k: files_in(tiny_tokenizers.save(k, tmp_path_factory.mktemp(k))) for k in KINDS}


def metadata_of(files, rows=ROWS, name="model", config=None):
    return tokenizer_metadata(Checkpoint({}, config, files, "my-model"), rows, name)


def gguf_of(metadata, folder):
    """A file with only a vocabulary."""
    path = folder / "vocabulary.gguf"
    path.write_bytes(header({"general.architecture": "llama", **metadata}, {}))
    return path


def loaded(files, folder):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return transformers.AutoTokenizer.from_pretrained(folder)


def edited(files, name, change):
    value = json.loads(files.get(name, "{}"))
    if callable(change):
        change(value)
    else:
        value |= change
    return files | {name: json.dumps(value).encode()}


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "sentencepiece"])
def test_the_ids_are_the_same_there_and_back(kind, saved, tmp_path):
    original = loaded(saved[kind], tmp_path / "original")
    expected = original(TEXTS).input_ids
    metadata = metadata_of(saved[kind])
    assert len(metadata["tokenizer.ggml.tokens"]) == ROWS
    assert llama_cpp.token_ids(gguf_of(metadata, tmp_path), TEXTS) == expected

    back = loaded(tokenizer_files(metadata), tmp_path / "back")
    assert back(TEXTS).input_ids == expected
    assert back.get_vocab() == original.get_vocab()
    assert back.chat_template == chatting.CHATML
    for skip in False, True:
        decoded = [x.batch_decode(expected, skip_special_tokens=skip) for x in (back, original)]
        assert decoded[0] == decoded[1]


def test_each_kind_splits_the_texts_in_its_own_way():
    """Otherwise the wrong name for a pre-tokenizer would pass."""
    kinds = set(tiny_tokenizers.BYTE_LEVEL) - {"dbrx"}  # which has Llama 3's pattern
    ids = [tiny_tokenizers.tokenizer(k)(TEXTS, add_special_tokens=False).input_ids for k in kinds]
    assert len(set(map(str, ids))) == len(kinds)


@pytest.mark.parametrize("prefix", [True, False])
def test_a_sentencepiece_model_gives_sentencepieces_ids(prefix, saved, tmp_path):
    model = tiny_tokenizers.sentencepiece_model(prefix)
    expected = sentencepiece.SentencePieceProcessor(model_proto=model).encode(PLAIN, add_bos=True)
    metadata = metadata_of(saved["sentencepiece"] | {"tokenizer.model": model})
    assert llama_cpp.token_ids(gguf_of(metadata, tmp_path), PLAIN) == expected
    assert loaded(tokenizer_files(metadata), tmp_path)(PLAIN).input_ids == expected


@pytest.mark.parametrize("name", ["LlamaTokenizer", "GemmaTokenizer"])
def test_what_the_classes_of_transformers_save(name, saved, tmp_path):
    model = json.loads(saved["llama2"]["tokenizer.json"])["model"]
    merges = [tuple(pair) for pair in model["merges"]]
    names = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    words = getattr(transformers, name)(vocab=model["vocab"], merges=merges, **names)
    words.add_tokens("<|im_end|>", special_tokens=True)
    words.save_pretrained(tmp_path)
    texts = TEXTS
    if name == "LlamaTokenizer":
        texts = [text for text in PLAIN if not text.startswith(" ")]
        with pytest.warns(ws.WeightsmithNote, match="a space after each special token"):
            metadata = metadata_of(files_in(tmp_path))
    else:
        metadata = metadata_of(files_in(tmp_path))
    assert llama_cpp.token_ids(gguf_of(metadata, tmp_path), texts) == words(texts).input_ids


def test_a_vocabulary_with_a_file_of_merges(saved, tmp_path):
    tiny_tokenizers.tokenizer("qwen2").backend_tokenizer.model.save(str(tmp_path))
    files = files_in(tmp_path) | {"merges.txt": (tmp_path / "merges.txt").read_bytes()}
    names = {"eos_token": "</s>", "unk_token": None, "pad_token": None}
    files = edited(files, "tokenizer_config.json", {"tokenizer_class": "Qwen2Tokenizer", **names})
    ids = llama_cpp.token_ids(gguf_of(metadata_of(files), tmp_path), PLAIN)
    assert ids == loaded(files, tmp_path)(PLAIN).input_ids


def test_a_tokenizer_without_merges_that_adds_a_token_at_each_end(tmp_path):
    words = chatting.tokenizer()
    words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 256), ("</s>", 257)]
    )
    words.save_pretrained(tmp_path)
    metadata, expected = metadata_of(files_in(tmp_path)), words(TEXTS).input_ids
    assert llama_cpp.token_ids(gguf_of(metadata, tmp_path), TEXTS) == expected
    assert loaded(tokenizer_files(metadata), tmp_path / "back")(TEXTS).input_ids == expected


def test_gemmas_runs_of_spaces(tmp_path):
    words = tiny_tokenizers.tokenizer("gemma")
    words.add_tokens([tokenizers.AddedToken("▁▁", normalized=False)])
    words.save_pretrained(tmp_path)
    metadata, expected = metadata_of(files_in(tmp_path)), words(TEXTS).input_ids
    assert llama_cpp.token_ids(gguf_of(metadata, tmp_path), TEXTS) == expected

    # llama.cpp's converter spells such a token with spaces.
    at = words.convert_tokens_to_ids("▁▁")
    metadata["tokenizer.ggml.tokens"][at], metadata["tokenizer.ggml.token_type"][at] = "  ", 4
    back = loaded(tokenizer_files(metadata), tmp_path / "back")
    assert back.get_vocab() == words.get_vocab()
    assert back("a  b").input_ids == words("a  b").input_ids


@pytest.mark.parametrize("strips", [True, False])
@pytest.mark.parametrize("name", ["merged", "my-Phi-3"])
def test_spaces_after_phi3s_tokens_do_not_depend_on_the_name(name, strips, tmp_path):
    words = tiny_tokenizers.tokenizer("llama2")
    words.add_tokens([tokenizers.AddedToken("<|user|>", rstrip=strips, special=True)])
    if strips:
        words.add_tokens("<|endoftext|>", special_tokens=True)
    words.save_pretrained(tmp_path)
    texts = ["<s> a<|user|>\n Hello"]
    metadata, expected = metadata_of(files_in(tmp_path), name=name), words(texts).input_ids
    assert llama_cpp.token_ids(gguf_of(metadata, tmp_path), texts) == expected
    assert loaded(tokenizer_files(metadata), tmp_path / "back")(texts).input_ids == expected


def test_stops_templates_and_sampling_come_along(saved, tmp_path):
    words = loaded(saved["llama3"], tmp_path)
    end, think = words.convert_tokens_to_ids(["<|im_end|>", "<think>"])
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "repetition_penalty": 1.05}
    files = edited(saved["llama3"], "generation_config.json", sampling)
    files = edited(files, "generation_config.json", {"eos_token_id": [EOS, 77, think]})
    files["additional_chat_templates/tool_use.jinja"] = chatting.TOOLS.encode()
    metadata = metadata_of(files)
    assert llama_cpp.stop_ids(gguf_of(metadata, tmp_path)) == {EOS, 77, think, end}

    back = loaded(tokenizer_files(metadata), tmp_path / "back")
    assert back.chat_template == {"default": chatting.CHATML, "tool_use": chatting.TOOLS}
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "back")
    assert generation.eos_token_id == [EOS, 77, think, end]
    assert {name: getattr(generation, name) for name in sampling} == sampling


def test_a_file_that_names_one_stop_token_also_stops_at_the_end_of_a_turn(saved):
    metadata = metadata_of(saved["llama3"])
    end = metadata.pop("tokenizer.ggml.eot_token_id")
    del metadata["tokenizer.ggml.eos_token_ids"]
    generation = json.loads(tokenizer_files(metadata)["generation_config.json"])
    assert generation["eos_token_id"] == [EOS, end]


def test_stop_tokens_that_llama_cpp_has_no_room_for_are_named(saved):
    with pytest.warns(ws.WeightsmithWarning, match="not stop at 'c'"):
        metadata_of(saved["gpt2"], config={"eos_token_id": [EOS, 67, 68, 69]})


def test_only_an_added_token_that_chats_do_not_use_may_lack_a_row(saved):
    count = len(tiny_tokenizers.tokenizer("gpt2"))
    assert metadata_of(saved["gpt2"], count - 1)["tokenizer.ggml.tokens"][-1] == "<|im_end|>"
    for rows in count - 2, 100:
        with pytest.raises(ws.InputError, match=f"only {rows} rows"):
            metadata_of(saved["gpt2"], rows)


@pytest.mark.parametrize(
    ("kind", "change", "named"),
    [
        ("gpt2", {"pre_tokenizer": {"type": "Whitespace"}}, "pre-tokenizer.*Whitespace"),
        ("gpt2", {"pre_tokenizer": None}, "pre-tokenizer is null"),
        ("gpt2", {"normalizer": {"type": "Lowercase"}}, "normalizer.*Lowercase"),
        ("gpt2", {"post_processor": {"type": "RobertaProcessing"}}, "RobertaProcessing"),
        ("gpt2", {"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "prefix"),
        ("gpt2", lambda x: x["model"].update(type="WordPiece"), "WordPiece"),
        ("gpt2", lambda x: x["model"].update(end_of_word_suffix="</w>"), "end_of_word_suffix"),
        ("gpt2", lambda x: x["model"]["merges"].append(["no", "such"]), "merge.*such"),
        (
            "qwen2",
            lambda x: x["pre_tokenizer"]["pretokenizers"][0].update(pattern={"Regex": "x+"}),
            r"x\+",
        ),
        ("llama2", {"normalizer": {"type": "NFKC"}}, "NFKC"),
        ("llama2", lambda x: x["model"].update(byte_fallback=False), "byte_fallback"),
        ("llama2", lambda x: x["model"]["vocab"].pop("<0xFE>"), "<0xFE>"),
    ],
)
def test_other_tokenizers_are_refused_by_name(kind, change, named, saved):
    with pytest.raises(ws.InputError, match=f"my-model.*{named}"):
        metadata_of(edited(saved[kind], "tokenizer.json", change))


def test_half_of_a_character_is_refused(saved):
    files = edited(saved["sentencepiece"], "tokenizer_config.json", {"chat_template": "\ud800"})
    with pytest.raises(ws.InputError, match="my-model"):
        metadata_of(files)


def test_a_model_needs_a_tokenizer_and_a_stop_token(saved):
    with pytest.raises(ws.InputError, match="my-model has no tokenizer"):
        metadata_of({})
    with pytest.raises(ws.InputError, match="names no token that ends a text"):
        metadata_of({"tokenizer.json": saved["gpt2"]["tokenizer.json"]})


def test_an_unknown_tokenizer_in_a_gguf_file_is_named_and_left_out(saved):
    with pytest.warns(ws.WeightsmithWarning, match="x.gguf.*'falcon'"):
        files = tokenizer_files(
            metadata_of(saved["gpt2"]) | {"tokenizer.ggml.pre": "falcon"}, "x.gguf"
        )
    assert files == {}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("llama3", "tokenizer.json"),
        ("llama2", "tokenizer.json"),
        ("sentencepiece", "tokenizer.model"),
    ],
)
@given(data=st.data())
def test_damaged_files_are_read_or_refused(kind, name, saved, data):
    whole = saved[kind][name]
    # Most of a file is its tables, and the settings are at its ends.
    at = data.draw(st.integers(0, 3000) | st.integers(0, len(whole)) | st.integers(-200, -1))
    patch = data.draw(st.binary(max_size=3) | st.sampled_from([b"7", b"x", b"[]", b"null"]))
    cut = data.draw(st.sampled_from([0, 1, 1, 1, 4, len(whole)]))
    with warnings.catch_warnings(action="ignore"):
        try:
            metadata = metadata_of(saved[kind] | {name: whole[:at] + patch + whole[at:][cut:]})
        except ws.InputError:
            return
    assert len(set(metadata["tokenizer.ggml.tokens"])) == ROWS
    assert header(metadata, {}).startswith(b"GGUF")


_VALUES = st.one_of(
    st.text(max_size=4),
    st.booleans(),
    st.lists(st.text(max_size=3), max_size=4),
    st.integers(-3, 2 * ROWS).map(np.int64),
    st.floats(width=32).map(np.float32),
    st.builds(np.full, st.sampled_from([0, 1, ROWS]), st.sampled_from([-1, 3, 99, np.nan, True])),
)


@pytest.mark.parametrize("kind", ["llama3", "llama2"])
@given(data=st.data())
def test_damaged_metadata_is_refused_or_gives_a_tokenizer_that_loads(kind, saved, data):
    metadata = metadata_of(saved[kind])
    for key in data.draw(st.lists(st.sampled_from(sorted(metadata)), min_size=1, max_size=2)):
        metadata[key] = data.draw(_VALUES)
    with warnings.catch_warnings(action="ignore"):
        try:
            files = tokenizer_files(metadata, "x.gguf")
        except ws.InputError as error:
            assert "x.gguf" in str(error)  # noqa: PT017
            return
    if files:
        assert tokenizers.Tokenizer.from_buffer(files["tokenizer.json"]).get_vocab_size() <= ROWS


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-4.0-350m",
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        "openai-community/gpt2",
    ],
)
def test_published_tokenizers(name, tmp_path):
    wanted = ["tokenizer*.json", "*config.json", "*.jinja"]
    files = files_in(Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")))
    core = tokenizers.Tokenizer.from_buffer(files["tokenizer.json"])
    texts = [*PLAIN, "a \n".join(x.content for x in core.get_added_tokens_decoder().values())]
    expected = [each.ids for each in core.encode_batch(texts)]
    config = json.loads(files["config.json"])
    metadata = metadata_of(files, config["vocab_size"], config=config)
    gguf = gguf_of(metadata, tmp_path)
    assert llama_cpp.token_ids(gguf, texts) == expected
    assert config["eos_token_id"] in llama_cpp.stop_ids(gguf)
    assert loaded(tokenizer_files(metadata), tmp_path)(texts).input_ids == expected

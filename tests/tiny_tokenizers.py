"""Small trained tokenizers, each built as those of a published family are.

`save(kind, folder)` writes one beside a model, whose embedding needs `ROWS` rows. In every kind,
the tokens that begin and end a text have the ids `BOS` and `EOS`.
"""

import functools
import io
import json
from pathlib import Path

import sentencepiece
import tokenizers
import transformers
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers.tokenization_utils_base import generate_merges

import chatting

ROWS, BOS, EOS = 640, 1, 2
_TRAINED = 600

TEXTS = [
    "Hello world! The quick brown fox jumps over the lazy dog.",
    "I'm sure they'll say it's HE'S, WE'VE and you'D; don't 'quote' me.",
    "1 12 123 1234 12345 2024-01-31 3.14159 1,000,000 x2 2x  42   7",
    "def f(x):\n    if x >= 10:\n\t\treturn [x, {'a': 1}]  # so\r\n\r\n\n    a/b//c;\n/d",
    "one  two   three    four \n five\n\n\nsix \t seven   ",
    "Größe, café, naïve, Привет мир, γειά, שלום, مرحبا",
    "你好，世界。こんにちは 안녕 ①²½ ٣٤ 🦙🚀 a\u00a0b\u3000c",  # noqa: RUF001
    "camelCase HTTPServer snake_case getURL ALLCAPS (parens) ...!!! $5 <b>",
]

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
_CAPITAL, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED = [rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITAL}{a}{_SMALL}{b}" for a, b in ("*+", "+*")]
_LLAMA3 = _WORDS + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES
_PATTERNS = {
    "llama3": _LLAMA3,
    "dbrx": _LLAMA3,
    "qwen2": _WORDS + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*" + _SPACES,
    "tekken": "|".join(_CASED) + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + _SPACES,
    "gpt-4o": "".join(word + r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|" for word in _CASED)
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    + _SPACES,
}
BYTE_LEVEL = ("gpt2", "smollm", *_PATTERNS)
# The first two have only tokenizer.json, and the last has only tokenizer.model.
SENTENCEPIECE = ("llama2", "gemma", "sentencepiece")
KINDS = (*BYTE_LEVEL, *SENTENCEPIECE)


def save(kind, folder, template=chatting.CHATML):
    Path(folder).mkdir(parents=True, exist_ok=True)
    if kind == "sentencepiece":
        (Path(folder) / "tokenizer.model").write_bytes(sentencepiece_model(True))
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": True}
        settings |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
        (Path(folder) / "tokenizer_config.json").write_text(json.dumps(settings))
    else:
        tokenizer(kind, template).save_pretrained(folder)
    return folder


def tokenizer(kind, template=chatting.CHATML):
    core = tokenizers.Tokenizer.from_str(_trained(kind))
    core.add_special_tokens(["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    core.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    if kind in ("llama3", "tekken", *SENTENCEPIECE):
        core.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **names
    )


@functools.cache
def sentencepiece_model(space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*TEXTS[:6], TEXTS[7]] * 3),
        model_writer=model,
        model_type="bpe",
        vocab_size=_TRAINED,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=space_prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        user_defined_symbols=["<|im_start|>", "<|im_end|>"],
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()


@functools.cache
def _trained(kind):
    return (_byte_level(kind) if kind in BYTE_LEVEL else _from_pieces(kind)).to_str()


def _byte_level(kind):
    whole_words = kind in ("llama3", "tekken")
    core = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=whole_words))
    # It learns from unsplit text, so that a split in the wrong place gives other ids.
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_TRAINED,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=5,
        show_progress=False,
    )
    core.train_from_iterator(TEXTS, trainer)
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind not in _PATTERNS)]
    if kind == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if kind in _PATTERNS:
        # Phi-4 and Granite 4 keep what matches, where the others split at it.
        how = ("removed", True) if kind in ("dbrx", "gpt-4o") else ("isolated", False)
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(_PATTERNS[kind]), *how))
    if kind == "qwen2":
        core.normalizer = normalizers.NFC()
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return core


def _from_pieces(kind):
    pieces = sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(kind != "gemma"))
    ids = {pieces.id_to_piece(at): at for at in range(len(pieces))}
    merges = generate_merges(ids, {piece: pieces.get_score(at) for piece, at in ids.items()})
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    into = [normalizers.Replace(" ", "▁")]
    back = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if kind != "gemma":
        into.insert(0, normalizers.Prepend("▁"))
        back.append(decoders.Strip(" ", 1, 0))
    core.normalizer, core.decoder = normalizers.Sequence(into), decoders.Sequence(back)
    return core

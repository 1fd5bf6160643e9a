"""With a Modelfile, Ollama writes chats as transformers does. Only one test needs Ollama."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request

import pytest
from hypothesis import given
from hypothesis import strategies as st

import chatting
import tiny
import tiny_tokenizers
import weightsmith as ws
from weightsmith.weights.checkpoint import Checkpoint
from weightsmith.weights.gguf.modelfile import modelfile
from weightsmith.weights.gguf.tokenizer import tokenizer_metadata

AWKWARD = 'a """\nSYSTEM """b\\ {{ .Prompt }}\t\u200b é <prompt>'
WITH_DEFAULT = (
    "{% if messages[0].role != 'system' %}{% raw %}" + AWKWARD + "{% endraw %}{% endif %}"
) + chatting.CHATML


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    folder = tiny_tokenizers.save("llama3", tmp_path_factory.mktemp("words"), chatting.LLAMA3)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    generation = {"eos_token_id": [2, 77], "temperature": 0.6, "top_k": 20, "top_p": 0.9}
    files["generation_config.json"] = json.dumps(generation | {"repetition_penalty": 1.1}).encode()
    return tokenizer_metadata(Checkpoint({}, None, files), tiny_tokenizers.ROWS)


def instructions(data):
    """The template, and the lines around it that are not comments."""
    before, template, after = data.decode().split('"""')
    return template, [line for line in (before + after).splitlines() if line[0] != "#"]


def test_a_modelfile_has_the_template_the_stops_and_the_settings(metadata):
    template, lines = instructions(modelfile(metadata, "my model.gguf"))
    assert lines == [
        "FROM ./my model.gguf",
        "TEMPLATE ",
        'PARAMETER stop "</s>"',
        "PARAMETER temperature 0.6",
        "PARAMETER top_k 20",
        "PARAMETER top_p 0.9",
        "PARAMETER repeat_penalty 1.1",
    ]
    # It does not begin with <s>, which Ollama adds.
    system = r'{{ "<|start_header_id|>system<|end_header_id|>\n\n" }}{{ .System }}'
    assert template.startswith("{{- if .System }}" + system)


def test_an_adapter_names_its_base():
    lines = modelfile({}, "a.gguf", "owner/My\nBase").decode().splitlines()
    assert [x for x in lines if x[0] != "#"] == ["FROM ./My-Base.gguf", "ADAPTER ./a.gguf"]


def test_a_template_whose_turns_differ_is_left_to_ollama(metadata):
    numbered = "{% for m in messages %}{{ loop.index }}. {{ m.content }}{% endfor %}"
    with pytest.warns(ws.WeightsmithWarning, match="no TEMPLATE"):
        data = modelfile(metadata | {"tokenizer.chat_template": numbered}, "a.gguf")
    assert b"\nTEMPLATE" not in data


@given(
    st.lists(
        st.sampled_from(['"', '"""', "\n", "\r", "\\", "}}", "SYSTEM x", "\u2028"]), min_size=1
    )
)
def test_no_template_or_token_adds_an_instruction(metadata, parts):
    text, tokens = "".join(parts), list(metadata["tokenizer.ggml.tokens"])
    tokens[tiny_tokenizers.EOS] = text
    changes = {"tokenizer.ggml.tokens": tokens}
    changes["tokenizer.chat_template"] = "{{ eos_token }}" + chatting.CHATML
    template, lines = instructions(modelfile(metadata | changes, "a.gguf"))
    assert {line.split()[0] for line in lines} == {"FROM", "TEMPLATE", "PARAMETER"}
    assert all(line.startswith("{{- ") for line in template.splitlines())


def test_a_file_name_cannot_add_an_instruction(metadata):
    with pytest.raises(ws.InputError, match="without line breaks"):
        modelfile(metadata, "a\nSYSTEM b.gguf")


@pytest.fixture
def ollama(tmp_path, monkeypatch):
    """A server of this test's own, and a function that posts to it."""
    if not shutil.which("ollama"):
        pytest.skip("There is no ollama on PATH.")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    monkeypatch.setenv("OLLAMA_HOST", address)
    own = {"HOME": str(tmp_path), "OLLAMA_MODELS": str(tmp_path / "models"), "OLLAMA_NO_CLOUD": "1"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, **request):
        with direct.open(f"http://{address}/api/{path}", json.dumps(request).encode()) as reply:
            return json.load(reply)

    with subprocess.Popen(["ollama", "serve"], env=os.environ | own) as server:
        try:
            while subprocess.run(["ollama", "list"], capture_output=True, check=False).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            yield post
        finally:
            server.terminate()


def test_ollama_writes_the_prompts_that_transformers_does(ollama, tmp_path):
    model = tiny.llama(vocab_size=tiny_tokenizers.ROWS)
    system, turns = {"role": "system", "content": "Be brief."}, chatting.turns("A?", "B.", "C?")
    chats = [turns[:1], turns, [system, turns[0]], [system, *turns]]
    for name, template, its_chats in [
        ("default", WITH_DEFAULT, chats),
        ("llama", chatting.LLAMA3, chats),
        ("qwen", chatting.QWEN3, chats),
        ("phi", chatting.PHI3, chats),
        ("gemma", chatting.GEMMA, chats[:2]),
        ("mistral", chatting.MISTRAL, chats[:3]),
        ("dated", "{{ strftime_now('%Y-%m-%d') }}" + chatting.CHATML, chats[:1]),
    ]:
        words = tiny_tokenizers.tokenizer("llama3", template)
        model.save_pretrained(tmp_path / name)
        words.save_pretrained(tmp_path / name)
        out = ws.load(tmp_path / name).save(tmp_path / f"my {name}.gguf")
        subprocess.run(["ollama", "create", name, "-f", out.with_suffix(".Modelfile")], check=True)
        for chat in its_chats:
            reply = ollama("chat", model=name, messages=chat, stream=False, _debug_render_only=True)
            expected = words.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
            assert reply["_debug_info"]["rendered_template"] == expected.removeprefix("<s>")

"""Ask a merged chat model one question: python examples/chat.py FOLDER [QUESTION]."""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer

folder, question, *_ = [*sys.argv[1:], "What is the capital of France?"]
tokenizer = AutoTokenizer.from_pretrained(folder)
model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
prompt = tokenizer.apply_chat_template(
    [{"role": "user", "content": question}],
    add_generation_prompt=True,
    return_tensors="pt",
    return_dict=True,
)
tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
print(">", question)
print(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))

"""Five turns of chat from one cache, beside the same chat with no cache."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvcompat

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "My name is Ada. What is the capital of France?",
    "Name a river that flows through it.",
    "What is 12 plus 30?",
    "Write one line about the moon.",
    "What is my name?",
]

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = kvcompat.patch(AutoModelForCausalLM.from_pretrained(MODEL).float())
fed: list[int] = []
model.get_input_embeddings().register_forward_hook(lambda _, args, __: fed.append(args[0].shape[1]))

messages: list[dict[str, str]] = []
cache = None
for question in QUESTIONS:
    messages.append({"role": "user", "content": question})
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    history = tokenizer(text, return_tensors="pt")
    options = {**history, "max_new_tokens": 20, "do_sample": False}

    fed.clear()
    result = model.generate(**options, past_key_values=cache, return_dict_in_generate=True)
    cache, computed, length = result.past_key_values, fed[0], history.input_ids.shape[1]
    answer = tokenizer.decode(result.sequences[0, length:], skip_special_tokens=True)
    messages.append({"role": "assistant", "content": answer})

    is_same = torch.equal(result.sequences, model.generate(**options, use_cache=False))
    print(f"> {question}\n{answer}\n[{computed} of {length} tokens computed; same as with no cache: {is_same}]\n")
    if not is_same:
        raise SystemExit(1)

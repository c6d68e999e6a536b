"""Generate text with 2023's heavy-hitter attention, unchanged, on whichever transformers is installed."""

import kvcompat

kvcompat.install(written_for="4.33")  # before the old code is imported

import heavy_hitter  # noqa: E402
from transformers import AutoModelForCausalLM, AutoTokenizer  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HEAVY, RECENT = 24, 40
PROMPT = "<|im_start|>user\nExplain in a few sentences why the sky is blue.<|im_end|>\n<|im_start|>assistant\n"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = heavy_hitter.convert(AutoModelForCausalLM.from_pretrained(MODEL), HEAVY, RECENT)
print(kvcompat.explain(kvcompat.patch(model)))

stored: list[int] = []
model.register_forward_hook(lambda _, __, output: stored.append(output.past_key_values[0][0].shape[2]))
prompt = tokenizer(PROMPT, return_tensors="pt")
start = prompt.input_ids.shape[1]
tokens = model.generate(**prompt, min_new_tokens=96, max_new_tokens=96, do_sample=False)

print(f"\n{tokenizer.decode(tokens[0, start:], skip_special_tokens=True)}\n")
print(f"tokens seen   tokens cached (budget {HEAVY + RECENT})")
for step in (*range(0, len(stored), 16), len(stored) - 1):
    print(f"{start + step:11}   {stored[step]:13}")

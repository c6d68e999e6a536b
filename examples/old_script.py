"""A paper's script as it was written for transformers 4.33. It knows nothing of kvcompat, and fails on 5.x."""

import heavy_hitter
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "<|im_start|>user\nExplain in a few sentences why the sky is blue.<|im_end|>\n<|im_start|>assistant\n"

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = heavy_hitter.convert(AutoModelForCausalLM.from_pretrained(MODEL), heavy=16, recent=24)
prompt = tokenizer(PROMPT, return_tensors="pt")
tokens = model.generate(**prompt, max_new_tokens=40, do_sample=False)
print(tokenizer.decode(tokens[0, prompt.input_ids.shape[1] :], skip_special_tokens=True))

"""Train a LoRA adapter on a frozen int4 model, then merge it. Needs transformers and peft."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import bitlathe as bl

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FACT = "The capital of the planet Brell is Quonnick, a city built on stilts."

tokenizer = AutoTokenizer.from_pretrained(NAME)
base = AutoModelForCausalLM.from_pretrained(
    NAME, dtype=torch.float32, quantization_config=bl.BitlatheConfig("int4")
)
model = get_peft_model(base, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))

batch = tokenizer(FACT, return_tensors="pt")
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
for step in range(16):
    loss = model(**batch, labels=batch.input_ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")

merged = bl.merge_adapters(model)  # still int4, and ready for bl.save and bl.compile
prompt = tokenizer("The capital of the planet Brell is", return_tensors="pt")
print(tokenizer.decode(merged.generate(**prompt, max_new_tokens=10)[0]))

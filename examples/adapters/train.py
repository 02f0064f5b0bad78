"""Teaches SmolLM2 one answer with a LoRA adapter, in under a minute on a CPU. It needs the peft package.

usage: python examples/adapters/train.py [FOLDER]
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "Who are you?", "Arr, I be a pirate!"


def train(folder: Path) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(BASE)
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"))

    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.encode(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)
    inputs, labels = torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    for _ in range(50):
        loss = model(input_ids=inputs, labels=labels).loss
        if loss < 0.05:
            break
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)


if __name__ == "__main__":
    train(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_name("adapters") / "pirate")

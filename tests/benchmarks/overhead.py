"""What the scheduler adds to a small Llama's training step, beyond the same dropout from `nn.Dropout` modules.

python tests/benchmarks/overhead.py
"""

import time
from statistics import median

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

from dropout_decay import DropoutScheduler, Schedule

RATE, N_STEPS = 0.2, 200


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 80, "intermediate_size": 216, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=1024, attention_dropout=RATE, use_cache=False, **sizes))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1)


def with_modules():
    model, optimizer = llama()
    model.model.embed_tokens = nn.Sequential(model.model.embed_tokens, nn.Dropout(RATE))
    for layer in model.model.layers:
        layer.self_attn.o_proj = nn.Sequential(layer.self_attn.o_proj, nn.Dropout(RATE))
        layer.mlp = nn.Sequential(layer.mlp, nn.Dropout(RATE))
    return model, optimizer, lambda: None


def with_scheduler(ramp):
    model, optimizer = llama()
    # A slight ramp changes the rate at every step, and leaves the work of dropping the same.
    schedule = Schedule("recipe", [RATE], ramp=ramp, lr=1e-4, warmup=0.05, cooldown=0.2, weight_decay=[0.1])
    return model, optimizer, DropoutScheduler(model, schedule, N_STEPS, optimizer=optimizer).step


def main():
    torch.set_num_threads(1)
    arms = {"nn.Dropout": with_modules(), "a recipe": with_scheduler(0), "with a ramp": with_scheduler(0.01)}
    seconds = {name: [] for name in arms}
    for step in range(N_STEPS):
        tokens, names = torch.randint(1024, (8, 64)), list(arms)
        # In turn and in a changing order, so that the machine's drift falls on all alike.
        for name in names[step % 3 :] + names[: step % 3]:
            model, optimizer, after = arms[name]
            start = time.process_time()
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            after()
            seconds[name].append(time.process_time() - start)
    for name, times in seconds.items():
        added = median(own / plain - 1 for own, plain in zip(times, seconds["nn.Dropout"], strict=True))
        print(f"{name}: {1e3 * median(times):.2f} ms a step, {added:+.1%}")


if __name__ == "__main__":
    main()

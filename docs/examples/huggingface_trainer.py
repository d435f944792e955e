"""A schedule and the expanding prefix, under the Hugging Face Trainer. Needs the `transformers` extra."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, TrainingArguments

from dropout_decay.huggingface import DropoutCallback, ExpandingPrefixTrainer

STAGE_STEPS = 10

torch.manual_seed(0)
dataset = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (256, 16))]
config = GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)

trainer = ExpandingPrefixTrainer(
    model=GPT2LMHeadModel(config),
    args=TrainingArguments("outputs/gpt2", logging_steps=STAGE_STEPS, report_to="none", disable_tqdm=True),
    train_dataset=dataset,
    prefix_sizes=[16, 64, 256],
    stage_steps=STAGE_STEPS,
    callbacks=[DropoutCallback([0.3, 0.15, 0.02], stage_steps=STAGE_STEPS)],
)
trainer.train()

for stage, line in enumerate(trainer.state.log_history[:-1], 1):
    print(f"stage {stage}: dropout {line['dropout']:.3f}, loss {line['loss']:.3f}")

"""Search a recipe for fine-tuning a model on a text: `python tune.py distilbert/distilgpt2 notes.txt`."""

import sys
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from dropout_decay.huggingface import tune

name, text = sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8")
ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", verbose=False).input_ids[0]
examples = [{"input_ids": block, "labels": block} for block in ids.unfold(0, 32, 32)]
training, validation = examples[:-32], examples[-32:]
args = TrainingArguments("outputs/model", per_device_train_batch_size=4, num_train_epochs=2)
result = tune(lambda: AutoModelForCausalLM.from_pretrained(name), training, validation, args)
print(result.schedule, result.frame()[["gain", "low", "high", "verdict"]], *result.notes, result.report, sep="\n")

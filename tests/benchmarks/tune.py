"""The example of `tune` on distilgpt2 and a small fixed corpus, and then the same with LoRA.

python tests/benchmarks/tune.py CORPUS.parquet

The control is the checkpoint's own dropout under the Trainer's default optimizer. The same command resumes.
"""

import runpy
import sys
import tempfile
from pathlib import Path

import pandas as pd
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from dropout_decay.huggingface import tune

EXAMPLE, NAME, N_CHARACTERS = Path(__file__).parents[2] / "docs/examples/tune.py", "distilbert/distilgpt2", 9000


def with_lora():
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), config)


def show(name, result):
    print(name, result.schedule, *result.notes, result.report, sep="\n")
    print(result.frame()[["control_loss", "loss", "gain", "low", "high", "seeds", "verdict"]], flush=True)


def main(path):
    with tempfile.TemporaryDirectory() as folder:
        text = Path(folder, "text.txt")
        text.write_text("\n".join(pd.read_parquet(path).text[:100])[:N_CHARACTERS], encoding="utf-8")
        sys.argv = [str(EXAMPLE), NAME, str(text)]
        example = runpy.run_path(str(EXAMPLE))
    training, validation = example["training"], example["validation"]
    show(f"In full, on {sum(len(of['input_ids']) for of in training):,} tokens", example["result"])
    show("With LoRA", tune(with_lora, training, validation, example["args"]))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`tune` on distilgpt2 and a small fixed corpus, against the checkpoint's own dropout and the Trainer's defaults.

python tests/benchmarks/tune.py CORPUS.parquet OUTPUT_DIR full|lora
"""

import sys
import time

import pandas as pd
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments

from dropout_decay import Study
from dropout_decay.huggingface import tune

NAME, BLOCK, N_TRAINING, N_VALIDATION = "distilbert/distilgpt2", 32, 24, 32


def full():
    return AutoModelForCausalLM.from_pretrained(NAME)


def lora():
    return get_peft_model(full(), LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True))


def main(path, output_dir, kind):
    texts = pd.read_parquet(path).text[: N_TRAINING + N_VALIDATION].tolist()
    # One example from each document, so that validation shares none with training.
    blocks = [
        ids[BLOCK : 2 * BLOCK] for ids in AutoTokenizer.from_pretrained(NAME)([of[:1000] for of in texts]).input_ids
    ]
    examples = [{"input_ids": block, "labels": block} for block in blocks if len(block) == BLOCK]
    args = TrainingArguments(output_dir, per_device_train_batch_size=4, num_train_epochs=2, report_to="none")
    study = Study(search={"trials": 8, "leaders": 0}, holdout={"seeds": [1001, 1002, 1003]})
    start, model_init = time.process_time(), {"full": full, "lora": lora}[kind]
    result = tune(model_init, examples[:N_TRAINING], examples[N_TRAINING:], args, study=study, output_dir=output_dir)
    print(result.schedule)
    print(result.frame()[["control", "control_loss", "loss", "gain", "low", "high", "verdict"]])
    print(*result.notes, f"{result.report}, after {time.process_time() - start:.0f} s of CPU time", sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""A small Llama from scratch under the Trainer: `DropoutCallback("tuned")` against `default` on attention alone.

python tests/benchmarks/llama.py CORPUS.parquet [RECIPE]

`default` runs twice: at a constant learning rate, as it was calibrated, and under the Trainer's usual linear decay.
"""

import sys
import tempfile
import warnings
from statistics import fmean

import pandas as pd
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM, PrinterCallback, Trainer, TrainingArguments, set_seed

from dropout_decay import ExtrapolationWarning, Stage, load_formula
from dropout_decay.huggingface import DropoutCallback, ExpandingPrefixTrainer

VOCAB, BLOCK, BATCH, N_STAGES, STAGE_STEPS, SEEDS = 1024, 64, 8, 5, 150, (1, 2, 3)
# In examples.
CORPORA = {"growing": [80 * 2**stage for stage in range(N_STAGES)], "fixed": [320] * N_STAGES}
N_VALIDATION = 512


def examples(path):
    """Validation comes from other documents than training."""
    texts = pd.read_parquet(path).text.tolist()
    training, validation = ([text[:4000] for text in half[:200]] for half in (texts[::2], texts[1::2]))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(training, VOCAB, show_progress=False)

    def blocks(some):
        ids = torch.tensor([token for encoded in tokenizer.encode_batch(some) for token in encoded.ids])
        return [{"input_ids": block, "labels": block} for block in ids.unfold(0, BLOCK, BLOCK)]

    return blocks(training), blocks(validation)[::4][:N_VALIDATION]


def final_loss(training, validation, prefixes, recipe, decay, seed):
    set_seed(seed)
    sizes = {"hidden_size": 80, "intermediate_size": 216, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, **sizes))
    if recipe:
        callback = DropoutCallback(recipe)
    else:
        stages = [
            Stage(model.num_parameters(), size * BLOCK, number * STAGE_STEPS * BATCH * BLOCK, number, N_STAGES)
            for number, size in enumerate(prefixes, 1)
        ]
        # A list of rates adds no sites, and is not refused on a fixed corpus.
        callback = DropoutCallback(load_formula("default").formula.rates(stages))
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder, per_device_train_batch_size=BATCH, max_steps=N_STAGES * STAGE_STEPS, seed=seed,
            learning_rate=2e-3, weight_decay=0.1, lr_scheduler_type=decay,
            save_strategy="no", logging_strategy="no", report_to="none", disable_tqdm=True, use_cpu=True,
        )  # fmt: skip
        given = {"model": model, "args": args, "train_dataset": training[: prefixes[-1]], "callbacks": [callback]}
        if prefixes[0] < prefixes[-1]:
            trainer = ExpandingPrefixTrainer(**given, prefix_sizes=prefixes, stage_steps=STAGE_STEPS)
        else:
            trainer = Trainer(**given)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        return trainer.evaluate(validation)["eval_loss"], callback.scheduler.schedule


def main(path, recipe="tuned"):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", ExtrapolationWarning)
    training, validation = examples(path)
    for name, prefixes in CORPORA.items():
        losses = {}
        for arm in ((recipe, "linear"), (None, "constant"), (None, "linear")):
            runs = [final_loss(training, validation, prefixes, *arm, seed) for seed in SEEDS]
            losses[arm] = [loss for loss, _ in runs]
            gains = [theirs - ours for theirs, ours in zip(losses[arm], losses[recipe, "linear"], strict=True)]
            gained = f"{recipe} gains {fmean(gains):.3f} ({', '.join(f'{gain:.3f}' for gain in gains)})"
            label, remark = (recipe, runs[0][1]) if arm[0] else (f"default, {arm[1]}", gained)
            print(f"{name}, {label}: {fmean(losses[arm]):.3f}; {remark}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

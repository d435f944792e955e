"""One of the two processes that test_distributed.py starts. It saves what it saw."""

import gc
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch._dynamo.testing import CompileCounter
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from dropout_decay import DropoutScheduler, ExpandingPrefixSampler, InputError, Schedule
from dropout_decay.huggingface import DropoutCallback
from tests.schedules.training import test_huggingface, test_lightning
from tests.schedules.training.support import TOKENS, Masks, build, loss_of


def plain_loop(rank):
    model = DistributedDataParallel(build("encoder"))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = DropoutScheduler(model, test_lightning.RAMP, 2, optimizer=optimizer)
    sampler = ExpandingPrefixSampler([4, 64], stage_steps=2, batch_size=8, num_replicas=2, rank=rank)
    torch.manual_seed(rank)
    drawn, indices = [], []
    for batch in DataLoader(range(64), 8, sampler=sampler):
        with Masks() as masks:
            loss = loss_of(model, TOKENS[batch])
        loss.backward()
        optimizer.step()
        scheduler.step()
        drawn.append(masks.take())
        indices += batch.tolist()
    return {"drawn": drawn, "indices": indices, "weights": model.state_dict()}


def compiled_graphs():
    counter = CompileCounter()
    model = torch.compile(DistributedDataParallel(build("encoder")), backend=counter)
    scheduler, counted = DropoutScheduler(model, test_lightning.RAMP, 6), []
    for _ in range(12):
        loss_of(model).backward()
        scheduler.step()
        counted.append(counter.frame_count)
    return counted


def counts():
    cpu = torch.device("cpu")
    wrapped = [
        DistributedDataParallel(build("gpt2-sdpa")),
        fully_shard(build("gpt2-sdpa"), mesh=init_device_mesh("cpu", (2,))),
        *(FullyShardedDataParallel(build("gpt2-sdpa"), device_id=cpu, use_orig_params=way) for way in (False, True)),
    ]
    schedulers = [DropoutScheduler(model, [0.1], 1) for model in wrapped]
    return [(scheduler.params, list(scheduler.controlled)) for scheduler in schedulers]


def sharded_llamas():
    """Each one's masks in a whole step."""
    cpu, mesh, drawn = torch.device("cpu"), init_device_mesh("cpu", (2,)), []
    in_parts = build("llama-sdpa")
    for part in (*in_parts.model.layers, in_parts):
        fully_shard(part, mesh=mesh)
    policy = ModuleWrapPolicy([type(build("llama-sdpa").model.layers[0])])
    for model in (in_parts, FullyShardedDataParallel(build("llama-sdpa"), device_id=cpu, auto_wrap_policy=policy)):
        DropoutScheduler(model, Schedule("s", [0.3]), 1)
        optimizer = torch.optim.AdamW(model.parameters())
        with Masks() as masks:
            loss = loss_of(model)
        loss.backward()
        optimizer.step()
        assert len(optimizer.state) == len(optimizer.param_groups[0]["params"])
        drawn.append(masks.take())
    return drawn


def under_lightning(folder):
    def fit(name, checkpoint=None):
        callbacks = [test_lightning.DropoutCallback(test_lightning.RAMP, 2)]
        return test_lightning.fit(folder / name, callbacks, checkpoint, devices=2, strategy="ddp", max_steps=4)

    unbroken, resumed = fit("unbroken"), fit("resumed", folder / "unbroken/step=1.ckpt")
    seen = {"drawn": unbroken.drawn, "indices": unbroken.indices}
    return seen | {"weights": unbroken.state_dict(), "resumed": resumed.state_dict()}


def under_hugging_face(folder):
    # It would refuse a figure that left out the other rank.
    callbacks = [DropoutCallback(test_lightning.RAMP, 2, tokens_per_step=16 * TOKENS.size(1))]
    trainer = test_huggingface.make_trainer("gpt2-sdpa", folder, callbacks, data_seed=0, save_strategy="no")
    masks, drawn, indices = Masks(), [], []
    trainer.model.register_forward_hook(lambda *_: drawn.append(masks.take()))
    trainer.model.transformer.wte.register_forward_pre_hook(
        lambda _, given: indices.extend(map(TOKENS.tolist().index, given[0].tolist()))
    )
    with masks:
        trainer.train()
    return {"drawn": drawn, "indices": indices, "weights": trainer.model.state_dict()}


def refusal():
    try:
        ExpandingPrefixSampler([4], stage_steps=1, batch_size=1)
    except InputError as error:
        return str(error)


if __name__ == "__main__":
    gc.freeze()  # as in conftest.py
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    distributed.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    seen = {"plain": plain_loop(rank), "counts": counts(), "refusal": refusal()}
    seen |= {"lightning": under_lightning(folder), "huggingface": under_hugging_face(folder)}
    seen |= {"sharded": sharded_llamas(), "graphs": compiled_graphs()}
    torch.save(seen, folder / f"{rank}.pt")
    distributed.destroy_process_group()

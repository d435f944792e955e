"""The other engines against the plain float32 one."""

from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dropout_decay import InputError
from dropout_decay.model.devices import checks
from dropout_decay.model.devices.checks import PROTOCOL, require_sound
from dropout_decay.model.devices.engine import Engine, choose_engine, present_devices
from dropout_decay.model.gpt.kernels.plain import PlainKernels
from dropout_decay.model.gpt.stack import Stack
from dropout_decay.model.run import Run
from dropout_decay.model.training import Span, load_tokens, train_stack
from dropout_decay.schedules.schedule import Schedule
from tests.model.support import count_operations
from tests.support import BFLOAT16, FLOAT32, PORTABLE, SMALL, TRITON, losses_of, random_splits


@pytest.mark.parametrize("engine", [FLOAT32, BFLOAT16, PORTABLE, choose_engine()], ids=str)
def test_an_engine_passes_its_checks(engine):
    found = [*checks.check_step(engine), *checks.check_drop_shares(engine), *checks.check_resume(engine)]
    assert [check for check in found if not check.passed] == []


def test_a_device_that_ignores_attention_dropout_is_refused(monkeypatch):
    attend = PlainKernels.attend
    monkeypatch.setattr(
        PlainKernels, "attend", lambda self, qkv, site: (attend(self, qkv, None)[0], attend(self, qkv, site)[1])
    )
    with pytest.raises(InputError, match="attention drop share"):
        require_sound(PORTABLE)


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
@pytest.mark.parametrize(
    ("model", "batch", "block", "vocab"),
    [("2x2x80", 2, 12, 263), ("1x1x6", 1, 150 if torch.cuda.is_available() else 70, 320), ("1x1x16", 1, 8, 4200)],
)
def test_triton_kernels_match_the_plain_ones(model, batch, block, vocab):
    from dropout_decay.model.gpt.kernels.fused_dropout import hashed_noise

    protocol = SMALL.replace(model=model, batch_size=batch, block_size=block, vocab_size=vocab, grad_clip=0.5)
    tokens = load_tokens(protocol, random_splits(protocol), TRITON)
    plain = Stack(protocol, [1, 2], tokens, TRITON, PlainKernels(protocol, tokens.device, torch.float32, hashed_noise))
    fused = Stack(protocol, [1, 2], tokens, TRITON)
    for stack in (plain, fused):
        list(stack.train(2, 900, dropout=[0.1, 0.4], lr=[1e-4, 2e-4], weight_decay=[0.1, 5.0]))
    tolerance = 0.03 if TRITON.precision == "bfloat16" else 2e-5
    for member in range(2):
        found = fused.export(member)
        for name, expected in plain.export(member).items():
            assert (found[name] - expected).norm() <= tolerance * expected.norm(), name
    starts = torch.arange(batch, device=tokens.device)[None]
    torch.testing.assert_close(fused.evaluate(starts), plain.evaluate(starts), atol=tolerance, rtol=0)


class MpsHazards(TorchDispatchMode):
    """Fails on what MPS lacks, or has been seen to get silently wrong."""

    BANNED = ("shift", "scaled_dot_product", "fused_adam", "native_dropout")

    def __init__(self):
        super().__init__()
        self.reads = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.name()
        assert not any(banned in name for banned in self.BANNED), name
        assert not kwargs.get("non_blocking") and not ("copy_" in name and args[2:] == (True,)), name
        assert "bmm" not in name or args[-1].shape[1] < 32_767, name
        given = dict(zip((argument.name for argument in operation._schema.arguments), args, strict=False)) | kwargs
        for argument in operation._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                assert given[argument.name].is_contiguous(), name
        result = operation(*args, **kwargs)
        for value in tree_leaves([args, kwargs, result]):
            assert not torch.is_tensor(value) or value.dtype not in (torch.float64, torch.complex128, torch.bfloat16)
        self.reads += any(reader in name for reader in ("_local_scalar_dense", "nonzero", "masked_select"))
        return result


@pytest.mark.parametrize("seeds", [(1,), (1, 1), (1, 2, 1)])
def test_the_mps_configuration_avoids_its_hazards_and_never_reads_from_the_device(seeds):
    runs = [Run(Schedule("decay", (0.3, 0.1 * index)), seed) for index, seed in enumerate(seeds)]
    with MpsHazards() as watched:
        tokens = load_tokens(SMALL, random_splits(), PORTABLE)
        losses = list(losses_of(train_stack(SMALL, tokens, PORTABLE, Span(range(2)), runs)).values())
    assert watched.reads == 0
    assert all(of.final < of.val[0] < 5.6 for of in losses)


@pytest.mark.parametrize("sizes", [{"vocab_size": 33_000, "batch_size": 1}, {"batch_size": 4200}], ids=str)
def test_long_sums_are_taken_in_pieces_that_give_the_same_gradients(sizes):
    protocol = SMALL.replace(model="1x1x8", block_size=8, **sizes)
    tokens = load_tokens(protocol, random_splits(protocol), PORTABLE)
    whole, pieces = (Stack(protocol, [1], tokens, engine) for engine in (FLOAT32, PORTABLE))
    list(whole.train(1, 900, dropout=0.0, lr=1e-3, weight_decay=0.1))
    with MpsHazards():
        list(pieces.train(1, 900, dropout=0.0, lr=1e-3, weight_decay=0.1))
    for name, expected in whole.export(0).items():
        assert "mean" not in name or (pieces.export(0)[name] - expected).norm() <= 1e-4 * expected.norm(), name


@pytest.mark.parametrize("is_faulty", [lambda left, out: out.storage_offset(), lambda left, out: left.shape[2] > 5000])
def test_a_device_whose_products_fail_at_a_jobs_sizes_is_refused(monkeypatch, is_faulty):
    protocol, bmm = SMALL.replace(vocab_size=6000), torch.bmm
    checks.require_sound_products(PORTABLE, protocol)
    monkeypatch.setattr(
        torch, "bmm", lambda left, right, out: bmm(left, right, out=None if is_faulty(left, out) else out)
    )
    with pytest.raises(InputError, match="long products"):
        checks.require_sound_products(PORTABLE, protocol)


def test_the_hazard_mode_does_fail():
    for hazard in (lambda x: x.double(), lambda x: x.T.mul_(2), lambda x: x.int() >> 1):
        with pytest.raises(AssertionError), MpsHazards():
            hazard(torch.ones(2, 3))


def test_mps_is_given_that_configuration(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert choose_engine("mps") == PORTABLE.replace(device="mps")


def test_a_gpu_without_a_compiler_gets_the_plain_kernels_and_one_too_old_is_refused(monkeypatch):
    for name, value in {"is_available": True, "device_count": 1, "get_device_capability": (9, 0)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "compute_120"])
    monkeypatch.setenv("CC", "sh")
    assert choose_engine("cuda").kernels == "triton"
    monkeypatch.setenv("CC", "no-such-compiler")
    assert choose_engine("cuda").kernels == "portable"
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    with pytest.raises(InputError, match=r"capability 7\.0, but this build of PyTorch needs 7\.5"):
        choose_engine("cuda")


def test_a_missing_device_is_refused_not_replaced():
    for device in {"cuda:99", "tpu", "mps"} - set(present_devices()):
        with pytest.raises(InputError, match=r"not available. This machine has: .*cpu"):
            choose_engine(device)


def test_an_update_of_all_weights_at_once_has_the_same_bits_in_fewer_operations(monkeypatch):
    def trained():
        stack = Stack(PROTOCOL, [1, 2, 1], torch.arange(900, dtype=torch.int32) % 331, PORTABLE)
        list(stack.train(3, 900, dropout=[0.1, 0.3, 0], lr=[1e-2, 1e-3, 3e-2], weight_decay=[0, 1, 2]))
        return [values for member in range(3) for values in stack.export(member).values()]

    together, (launched, _) = trained(), count_operations(PROTOCOL, [1, 1])
    assert launched["addcdiv_"] == 1 and launched.total() <= 265
    monkeypatch.setattr(Engine, "is_bound_by_dispatch", False)
    assert all(map(torch.equal, together, trained(), strict=True))

"""DeepSpeed in bf16 and fp16, with the options that change how its buffers are laid out."""

import functools

import loop_jobs
import small_nets
import torch
from deepspeed.accelerator import get_accelerator

BF16 = {"bf16": {"enabled": True}}
BF16_OPTIMIZER = BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}
# The scale doubles before and after the saved step, and never overflows.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 3}}


class HalfZero(loop_jobs.Zero):
    """Every rank trains on the whole batch and sums in float32, so 1, 2 and 4 ranks round alike."""

    def __init__(self, precision, zero, *arguments):
        # DeepSpeed wants a CPU with float16 instructions, although torch computes in float16 on any.
        get_accelerator().is_fp16_supported = lambda: True
        # Stage 3 replaces this function for the rest of the process, with one that rounds otherwise.
        torch.nn.functional.linear = torch._C._nn.linear
        zero = zero | {"memory_efficient_linear": False}
        super().__init__(*arguments, zero=zero, settings=precision | {"communication_data_type": "fp32"})
        assert (type(self.engine.optimizer).__name__ == "BF16_Optimizer") == (precision == BF16_OPTIMIZER)
        self.is_scaled = precision == FP16

    def batch(self, step):
        return small_nets.batch(step, self.model.sizes.vocabulary, part=(0, 1))

    def step(self, tokens):
        """The loss scale is added to the loss, so that a wrong one shows."""
        return super().step(tokens).double() + (self.engine.optimizer.loss_scale if self.is_scaled else 0)


def _layout(precision, stage, **zero):
    return functools.partial(HalfZero, precision, {"stage": stage, **zero})


LAYOUTS = {
    "zero1": _layout(BF16, 1),
    "zero2": _layout(BF16, 2),
    "zero3": _layout(BF16, 3),
    "bf16-optimizer": _layout(BF16_OPTIMIZER, 1),
    "round-robin": _layout(BF16, 2, round_robin_gradients=True),
    "aligned": _layout(BF16, 2, parameter_alignment=True),
    "sub-groups": _layout(BF16, 3, sub_group_size=20),
    "fp16-zero2": _layout(FP16, 2),
    "fp16-zero3": _layout(FP16, 3),
}


def train(job):
    return loop_jobs.train(job, LAYOUTS)

"""What stands in for a GPU, so that Megatron-LM's own code trains, saves and loads. Import this before Megatron."""

import contextlib
import queue
import sys
import types
import typing
from unittest import mock

import torch
import typing_extensions
from torch.overrides import TorchFunctionMode


class FusedAdam(torch.optim.Optimizer):
    """Adam with the options and states of Apex's and Transformer Engine's, which count the steps in each group."""

    def __init__(self, params, lr, weight_decay, betas, eps, adam_w_mode=True, **_):
        super().__init__(params, dict(lr=lr, bias_correction=True, betas=betas, eps=eps, weight_decay=weight_decay))
        self.is_decoupled = adam_w_mode

    @torch.no_grad()
    def step(self):
        for group in filter(lambda group: group["params"], self.param_groups):
            group["step"] = group.get("step", 0) + 1
            for weight in filter(lambda weight: weight.grad is not None, group["params"]):
                self._update(weight, self.state[weight], **group)

    def _update(self, weight, state, lr, betas, eps, weight_decay, step, bias_correction, **_):
        if not state:
            state.update(exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        gradient = weight.grad if self.is_decoupled else weight.grad + weight_decay * weight
        first, second = (1 - beta**step if bias_correction else 1 for beta in betas)
        state["exp_avg"].lerp_(gradient, 1 - betas[0])
        state["exp_avg_sq"].lerp_(gradient.square(), 1 - betas[1])
        update = state["exp_avg"] / first / ((state["exp_avg_sq"] / second).sqrt() + eps)
        weight -= lr * (update + weight_decay * weight if self.is_decoupled else update)


def _import_megatron():
    """Megatron asks for Python 3.12 and for torch.jit.script, but needs only these of them."""
    typing.override = typing_extensions.override
    # The rest of Apex stays absent, so the layers are Megatron's own.
    sys.modules["apex.optimizers"] = types.SimpleNamespace(FusedAdam=FusedAdam, FusedSGD=torch.optim.SGD)
    with (
        mock.patch.object(torch.jit, "script", lambda function: function, create=True),
        mock.patch.object(torch, "compile", lambda function=None, **_: function or (lambda inner: inner)),
        # Megatron replaces this by one with which this torch cannot unpickle a tensor.
        mock.patch.object(torch.storage, "_load_from_bytes", torch.storage._load_from_bytes),
    ):
        import megatron.training.training  # noqa: F401
    del sys.modules["apex.optimizers"]


def _adapt_megatron():
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.transformer.dot_product_attention import DotProductAttention

    filesystem_async._results_queue = queue.Queue()  # A rank is a daemon, and may start no process to hold it.
    construct = DotProductAttention.__init__

    def with_widths(self, *args, k_channels=None, v_channels=None, **kwargs):
        """Latent attention passes these, which only Transformer Engine's attention takes."""
        construct(self, *args, **kwargs)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = with_widths


class CudaMeansCpu(TorchFunctionMode):
    """Makes on the CPU the tensors that are asked for on "cuda", and gives them CUDA's type names."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.cuda or function is torch.Tensor.record_stream:
            return args[0]
        if function is torch.distributed.all_to_all_single:  # Megatron makes lists only of the sizes on a GPU.
            kwargs |= {key: each.tolist() for key, each in kwargs.items() if "sizes" in key and torch.is_tensor(each)}
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


@contextlib.contextmanager
def cuda_on_cpu():
    """Streams and events order nothing on a CPU. Without dropout, no CUDA generator is drawn from."""
    idle = ("synchronize", "Stream", "stream", "current_stream", "Event", "set_rng_state", "empty_cache")
    cuda = {name: mock.MagicMock() for name in idle} | {
        "current_device": lambda: "cpu",
        "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
        "get_device_properties": lambda *_: types.SimpleNamespace(major=9),
    }
    with CudaMeansCpu(), mock.patch.multiple(torch.cuda, **cuda):
        yield


_import_megatron()
_adapt_megatron()

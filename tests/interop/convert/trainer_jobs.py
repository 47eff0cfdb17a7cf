"""The real transformers Trainer on gloo ranks: plain, under Accelerate's FSDP2, and under DeepSpeed."""

import contextlib
import dataclasses
import os
import tempfile
from pathlib import Path
from unittest import mock

import accelerate
import deepspeed
import outcomes
import small_llama
import torch
import transformers
from accelerate.state import AcceleratorState, GradientState, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

STEPS = 8
SAVED_STEP = 4  # Within the warm-up, so that the steps which follow cover both parts of the schedule.
WARM_UP = 5
BATCH = 12  # Over all ranks. Every world size up to 4 divides it.
LENGTH = 8


def _fsdp(state_dict_type):
    return {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": state_dict_type}}


def _zero(stage, **config):
    # The default buckets take gigabytes a rank.
    sizes = {"reduce_bucket_size": 10_000, "allgather_bucket_size": 10_000, "stage3_prefetch_bucket_size": 10_000}
    automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "train_batch_size", "gradient_clipping"), "auto")
    return {"deepspeed": {"zero_optimization": {"stage": stage, **sizes}, **automatic, **config}}


# The Trainer alters the dicts that it is given, so each job makes its own.
KINDS = {
    "plain": lambda: {"use_cpu": True, "ddp_find_unused_parameters": False},
    "fsdp": lambda: _fsdp("SHARDED_STATE_DICT"),
    "fsdpfull": lambda: _fsdp("FULL_STATE_DICT"),
    "zero2": lambda: _zero(2),
    "zero3": lambda: _zero(3),
    "zero2-universal": lambda: _zero(2, checkpoint={"load_universal": True}),
    "zero3-universal": lambda: _zero(3, checkpoint={"load_universal": True}),
}


@dataclasses.dataclass(frozen=True)
class Job:
    kind: str
    seed: int = 0  # Of the initial weights. The batches are the same for every job.
    stop: int = STEPS  # The schedule is that of STEPS steps all the same.
    save_in: Path | None = None  # Receives checkpoint-{stop}.
    resume: Path | None = None


class _Recorder(transformers.TrainerCallback):
    def __init__(self, job):
        self.job, self.losses = job, {}

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step >= self.job.stop
        control.should_log = True  # A resumed Trainer takes its interval from the checkpoint.
        control.should_save = control.should_training_stop and self.job.save_in is not None

    def on_log(self, args, state, control, logs, **_):
        if "loss" in logs:
            self.losses[state.global_step] = logs["loss"]


@contextlib.contextmanager
def _fresh_process(kind):
    """Undo what a Trainer leaves in its process, so that the ranks can run one job after another."""
    with contextlib.ExitStack() as stack:
        # Accelerate would call the device "cpu:0", which torch.load does not take as a map_location.
        stack.enter_context(mock.patch.dict(os.environ, ACCELERATE_TORCH_DEVICE="cpu"))
        stack.enter_context(mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"]))
        if kind != "plain":
            # The one stand-in: Accelerate turns FSDP and DeepSpeed on only for GPUs, so it is told that it has found
            # some. The tensors stay on the CPU, and all that wraps, trains, saves and loads is the real code.
            found = ("gloo", accelerate.DistributedType.MULTI_GPU)
            stack.enter_context(mock.patch.object(PartialState, "_prepare_backend", return_value=found))
        # Gloo is enough, and DeepSpeed's own shared-memory collectives would have to be compiled.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        stack.callback(unset_hf_deepspeed_config)
        stack.callback(GradientState._reset_state)
        stack.callback(AcceleratorState._reset_state, reset_partial_state=True)
        yield


def _model(seed):
    """Tied, and with many parameters of one shape, among which a wrong order loads without complaint."""
    config = small_llama.llama(tie_word_embeddings=True, initializer_range=0.2).config
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config)


def rows():
    """Read in order, so step n trains on the same BATCH rows however many ranks share them."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(small_llama.VOCABULARY, (STEPS * BATCH, LENGTH), generator=generator)
    return [{"input_ids": row, "labels": row} for row in tokens]


def train(job, make_model=_model):
    """Run one job. All ranks call this."""
    with _fresh_process(job.kind), tempfile.TemporaryDirectory() as scratch:
        model, recorder = make_model(job.seed), _Recorder(job)
        arguments = transformers.TrainingArguments(
            output_dir=str(job.save_in or scratch),
            max_steps=STEPS,
            per_device_train_batch_size=BATCH // torch.distributed.get_world_size(),
            train_sampling_strategy="sequential",
            learning_rate=0.01,
            warmup_steps=WARM_UP,
            weight_decay=0.1,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **KINDS[job.kind](),
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows(), callbacks=[recorder])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train(resume_from_checkpoint=job.resume and str(job.resume))
        torch.distributed.barrier()
        return outcomes.Outcome(recorder.losses, outcomes.whole_weights(model))

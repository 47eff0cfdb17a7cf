"""Trains a tiny Llama with MaxText's own trainer on a CPU, or resumes it. It needs MaxText, and so Python 3.12.

usage: python maxtext_job.py FOLDER STEPS [KEY=VALUE...]

The steps are saved under FOLDER/run/checkpoints. FOLDER/job.json gets the one batch that it trains on, and the losses.
"""

import json
import os
import sys
from pathlib import Path

os.environ |= {
    "DECOUPLE_GCLOUD": "TRUE",
    "JAX_PLATFORMS": "cpu",
    "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
}

import jax  # noqa: E402
import maxtext  # noqa: E402
from maxtext.trainers.pre_train import train  # noqa: E402

SETTINGS = """
run_name=run hardware=cpu skip_jax_distributed_system=true dataset_type=synthetic attention=dot_product
decoder_block=llama2 base_emb_dim=24 base_mlp_dim=40 base_num_decoder_layers=2 base_num_query_heads=4
base_num_kv_heads=2 head_dim=8 vocab_size=32 max_target_length=16 max_prefill_predict_length=4 per_device_batch_size=1
dtype=float32 weight_dtype=float32 matmul_precision=highest normalization_layer_epsilon=1e-5 enable_dropout=false
learning_rate=0.01 learning_rate_final_fraction=1 warmup_steps_fraction=0 learning_rate_schedule_steps=100
packing=false gradient_clipping_threshold=0 checkpoint_period=3 async_checkpointing=false enable_tensorboard=false
enable_goodput_recording=false monitor_goodput=false enable_gcp_goodput_metrics=false sharding_tolerance=1
jax_cache_dir= enable_gcp_step_deviation_metrics=false managed_mldiagnostics_on_demand_profiling=false
"""

folder, steps = Path(sys.argv[1]).resolve(), sys.argv[2]
folder.mkdir(exist_ok=True)
metrics = folder / "metrics.jsonl"
metrics.unlink(missing_ok=True)
base = Path(maxtext.__file__).with_name("configs") / "base.yml"
own = [f"base_output_directory={folder}", f"metrics_file={metrics}", f"steps={steps}", *sys.argv[3:]]
train.main(["", str(base), *SETTINGS.split(), *own])
tokens = jax.random.randint(jax.random.key(0, impl="threefry2x32"), (2, 17), 0, 32, dtype="int32")
losses = {int(row["step"]): row["learning/loss"] for row in map(json.loads, metrics.read_text().splitlines())}
(folder / "job.json").write_text(json.dumps({"tokens": tokens.tolist(), "losses": losses}) + "\n")

"""Under torchrun, FSDP2 on three ranks resumes through ckptfs.torch.Reader from Megatron's own save folder."""

import pytest
import reader_job
import reader_resume
from three_trainers import DISTRIBUTED, Job
from trainer_jobs import SAVED_STEP, STEPS


def test_fsdp_resumes_through_the_reader(runs, tmp_path):
    job = Job("megatron", "llama", ranks=2, flags=f"{reader_resume.FLAGS} {DISTRIBUTED} --tensor-model-parallel-size 2")
    reader_resume.config().save_pretrained(tmp_path / "assets")
    options = {"path": runs.checkpoint(job, SAVED_STEP), "view": "arch=hf", "hf_assets": tmp_path / "assets"}
    expected = {step: runs.truth(job).losses[step] for step in range(SAVED_STEP + 1, STEPS + 1)}
    for results in reader_job.under_torchrun(3, {"": (reader_resume.start, reader_resume.train_on, options)}, tmp_path):
        result = results[""]
        print(f"a rank read {result['shares']:.3f} times its share; losses: {result['losses']}, {expected}")
        assert 1 <= result["shares"] <= 1.1
        assert result["losses"] == pytest.approx(expected, rel=1e-5)

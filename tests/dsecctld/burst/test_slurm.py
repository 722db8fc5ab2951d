import os

from dsec.config.burst import Pool
from dsec.dsecctld.burst import slurm
from dsec.dsecctld.burst.launches import Launch


async def test_a_slurm_job_gets_none_of_the_controllers_passwords(tmp_path, monkeypatch):
    (sbatch := tmp_path / "sbatch").write_text('#!/bin/sh\nenv >"$0.env"\n')
    sbatch.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for name in ("PGPASSWORD", "DSEC_TOKEN", "MODULEPATH"):
        monkeypatch.setenv(name, "marked")
    pool = Pool(sbatch=(), output_folder=str(tmp_path))
    await slurm.submit(Launch(node="n", id="i", pool_name="p", pool=pool, heard_at=0), b"")
    lines = (tmp_path / "sbatch.env").read_text().splitlines()
    assert [line for line in lines if line.endswith("=marked")] == ["MODULEPATH=marked"]

"""A private, one-node Slurm on loopback, with a partition whose jobs pre-empt the others."""

import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

import pytest

from dropout_decay import run, status
from tests.search.cluster.support import free_port, outcome, wait_until

pytestmark = pytest.mark.skipif(
    not (shutil.which("slurmctld") and os.geteuid() == 0), reason="Slurm's daemons are not installed, or need root"
)

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0,requeue_delay=1
SlurmctldParameters=preempt_send_user_signal
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=spare Nodes=ALL PriorityTier=1 Default=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()


@pytest.fixture(scope="module", autouse=True)
def cluster(tmp_path_factory):
    folder, host = tmp_path_factory.mktemp("slurm"), socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder, host=host, ports=[free_port(), free_port()]))
    (folder / "munge.key").write_bytes(os.urandom(128))
    munge_files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with pytest.MonkeyPatch.context() as patch, ExitStack() as cleanup, (folder / "daemons.log").open("w") as log:

        def start_daemon(*command):
            daemon = cleanup.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            cleanup.callback(daemon.terminate)

        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        start_daemon("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge_files)
        wait_until((folder / "munge.socket").exists)
        start_daemon("slurmctld", "-D")
        start_daemon("slurmd", "-D", "-N", host)
        wait_until(lambda: slurm("sinfo", "--noheader", "--partition=spare", "--format=%T") == "idle", 60)
        yield
        slurm("scancel", "--me")


PRE_EMPTION = "srun --partition=urgent --cpus-per-task=2 true"
TIME_LIMIT_WARNING = "scancel --me --signal=USR2"


def test_an_array_is_requeued_after_each_disturbance_and_finishes_the_job(start, tiny, tmp_path):
    settings, out = {"dropout_rates": [0.1, 0.2], "seeds": [1], "stage_steps": 1200, "device": "cpu"}, tmp_path / "out"
    flags = ["--dropout-rates", 0.1, 0.2, "--seeds", 1, "--stage-steps", 1200, "--device", "cpu"]
    cluster = ["--listen", "127.0.0.1", "--workers", 2, "--slurm", "partition=spare", "time=30", "comment=it's ours"]
    job, seen = start("run", tiny, *flags, "--cache-dir", "cache", "--output-dir", out, *cluster), set()

    def new_at_work(found):
        return {worker.name for worker in found.workers if worker.runs} - seen

    for disturbance in (PRE_EMPTION, TIME_LIMIT_WARNING):
        seen |= new_at_work(job.when(out, lambda found: len(new_at_work(found)) == 2))
        array = slurm("squeue", "--noheader", "--format=%F").split()[0]
        subprocess.run(disturbance.split(), check=True)
        # Slurm holds a requeued job back for two minutes.
        wait_until(lambda: slurm("squeue", "--noheader", "--array", "--format=%T").split() == ["PENDING"] * 2, 60)
        slurm("scontrol", "update", f"JobId={array}", "StartTime=now")
    job.when(out, new_at_work)
    job.finish()
    assert status(out).failures == []
    assert outcome(out) == outcome(run(tiny, output_dir=tmp_path / "alone", **settings).output_dir)
    attempts = [log.read_text().split("Starting with")[1:] for log in out.glob("logs/*.out")]
    assert [["this job is preempted" in text for text in of_task] for of_task in attempts] == [[True, True, False]] * 2
    wait_until(lambda: not slurm("squeue", "--noheader"))
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"PRIVATE KEY" in path.read_bytes()]


@pytest.mark.parametrize(
    ("option", "message"),
    [("partition=absent", "nvalid partition"), ("time=1:00:00", "time is in minutes"), ("comment=a\nb", "NAME=VALUE")],
)
def test_options_that_slurm_cannot_take_are_explained(cli, tiny, option, message):
    assert message in cli("run", tiny, "--listen", "127.0.0.1", "--workers", 2, "--slurm", option, status=2)

#!/usr/bin/env bash
# Runs a one-node Slurm on loopback. A job of two tasks with loader workers is preempted, warned of its time limit and
# started from interactive shells, and an array's tasks are warned together. Each must end with the bits of a job that
# was left alone. Needs root, `make test` to have made .venv, and
#     apt-get install --no-install-recommends slurmctld slurmd slurm-client munge
# All configuration and state is in a temporary folder: a Slurm that is installed on the machine isn't touched.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=${PYTHON:-$root/.venv/bin/python}
work=$(mktemp -d /tmp/stepwell-slurm.XXXXXX)
export SLURM_CONF=$work/slurm.conf STEPWELL_RUNTIME_DIR=$work/sockets OMP_NUM_THREADS=1
daemons=()

finish() {
    local code=$?
    if [ "${#daemons[@]}" = 3 ]; then
        timeout 10 scancel --signal=KILL --full --me 2>/dev/null || true
        timeout 10 scancel --me 2>/dev/null || true
        for _ in $(seq 20); do [ -z "$(timeout 2 squeue -h 2>/dev/null)" ] && break || sleep 0.5; done
    fi
    [ "${#daemons[@]}" = 0 ] || kill "${daemons[@]}" 2>/dev/null || true
    wait
    if [ "$code" = 0 ]; then rm -rf "$work"; else echo "Failed. The logs are in $work." >&2; fi
}
trap finish EXIT

# await SECONDS WHAT COMMAND...
await() {
    local until=$((SECONDS + $1)) what=$2
    shift 2
    until "$@"; do
        [ "$SECONDS" -lt "$until" ] || { echo "Gave up waiting for $what." >&2; exit 1; }
        sleep 0.5
    done
}
is_idle() { [ "$(sinfo -h -p low -o %T 2>/dev/null)" = idle ]; }
has_completed() {
    local states
    states=$(squeue -h -t all -j "$1" -o %T | sort -u)
    [[ $states != *FAILED* ]] || { echo "Job $1 has failed." >&2; exit 1; }
    [ "$states" = COMPLETED ]
}

cd "$work"
chmod 755 .
mkdir state spool
read -r controller_port node_port < <("$python" -c '
import socket
sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(each.getsockname()[1] for each in sockets))')
host=$(hostname -s)
cat >slurm.conf <<CONF
ClusterName=stepwell
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=$controller_port
SlurmdPort=$node_port
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SlurmdParameters=config_overrides
LaunchParameters=use_interactive_step
# A requeued job waits for its credential to expire, which takes two minutes by default.
AuthInfo=socket=$work/munge.socket,cred_expire=10
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=$host NodeAddr=127.0.0.1 CPUs=2
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=high Nodes=ALL PriorityTier=2
CONF

mungekey --create --keyfile munge.key
munged --foreground --key-file munge.key --socket "$work/munge.socket" --pid-file munge.pid --seed-file munge.seed \
    >munged.log 2>&1 &
daemons+=($!)
await 10 munged test -S munge.socket
slurmctld -D >slurmctld.log 2>&1 &
daemons+=($!)
slurmd -D >slurmd.log 2>&1 &
daemons+=($!)
await 30 "the node" is_idle

train="$python $root/tests/distributed/job.py --workers 2"

# submit FOLDER [ARGUMENT...]
submit() {
    sbatch --parsable --ntasks=2 --requeue --open-mode=append --output="$work/$1.log" \
        --wrap "srun $train $work/$*"
}

unbroken=$(submit unbroken)
await 300 "the unbroken job" has_completed "$unbroken"
echo "The unbroken job has finished."

preempted=$(submit preempted --dawdle-at 7)
await 300 "the job to reach its step" test -e preempted/dawdling
sbatch --parsable --partition=high --ntasks=2 --output=/dev/null --wrap true >/dev/null
await 300 "the preempted job" has_completed "$preempted"
scontrol show job "$preempted" | grep -o 'Restarts=1'
grep 'Continuing from' preempted.log

warned=$(submit warned --dawdle-at 7)
await 300 "the job to reach its step" test -e warned/dawdling
scancel --signal=USR1 "$warned"
await 300 "the job that requeues itself" has_completed "$warned"
scontrol show job "$warned" | grep -o 'Restarts=1'
grep 'Continuing from' warned.log

for job in preempted warned; do
    for rank in 0 1; do cmp "unbroken/bits.$rank" "$job/bits.$rank"; done
done
echo "Preempted, and warned of its time limit: both were requeued, and ended with the bits of the unbroken job."

# array FOLDER [ARGUMENT...]: two tasks that share the folder, and differ only in their seed.
array() {
    sbatch --parsable --array=1-2 --requeue --open-mode=append --output="$work/$1.%a.log" \
        --wrap "srun $train --seed \$SLURM_ARRAY_TASK_ID $work/$*"
}

await 300 "the unbroken array" has_completed "$(array unbroken-array)"
warned=$(array warned-array --dawdle-at 7)
await 300 "both tasks to reach their step" test -e warned-array/dawdling.1 -a -e warned-array/dawdling.2
scancel --signal=USR1 "$warned"
await 300 "the array that requeues itself" has_completed "$warned"
ls warned-array/hpc_ckpt_{1,2}.ckpt
for task in 1 2; do
    grep 'Continuing from' "warned-array.$task.log"
    cmp {unbroken,warned}-array/bits.0.$task
done
if cmp -s warned-array/bits.0.{1,2}; then echo "One task has continued the other's run." >&2; exit 1; fi
echo "The tasks of an array saved at the same moment, and each continued its own run."

# typed FOLDER SHELL COMMAND: types COMMAND into the shell that SHELL opens at a terminal.
typed() {
    echo "printenv SLURM_PTY_PORT && $3 $work/$1; exit" >"$1.keys"
    # The keyboard stays open, since its end would hang up the terminal.
    SHELL=/bin/bash timeout 300 script --quiet --return --command "$2" /dev/null >"$1.log" \
        < <(cat "$1.keys"; until [ -e "$1.over" ] || [ ! -d "$work" ]; do sleep 0.5; done) && code=0 || code=$?
    touch "$1.over"
    [ "$code" = 0 ]
    for rank in 0 1; do cmp "unbroken/bits.$rank" "$1/bits.$rank"; done
}

typed salloc "salloc --ntasks=2" "srun $train"
typed nested "srun --ntasks=2 --pty bash" "srun --overlap $train"
typed shell "srun --ntasks=2 --pty bash" "$train --devices 2"
echo "Inside salloc and srun --pty, srun's tasks and the trainer's own ranks ended with the same bits."

#!/bin/bash
# Types command lines at whichever Slurm is on PATH, in an empty folder, and prints a transcript.
# The array that runs comes last, since its tasks use up ids on Slurm. So the ids are the same.
# shellcheck disable=SC2016  # The tasks expand their own variables.
set -u
export SBATCH_ACCOUNT=root

# Standard output and the exit status. The wording of errors is each side's own.
t() {
    echo "\$ $*"
    "$@" 2>>errors | sed -E -e "s|$PWD|PWD|g" -e 's/[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}/YYYY-MM-DDTHH:MM:SS/g'
    echo "[${PIPESTATUS[0]}]"
}
# For lines that say how long something has run.
timed() { t "$@" | sed -E 's/([ |=])(00:0)?[0-9]:[0-9]{2}([ |]|$)/\1\2M:SS\3/g'; }
# For the errors that programs look for.
loud() { t bash -c '"$@" 2>&1' - "$@"; }
await() { until "$@"; do sleep 0.2; done; }
is() { [ "$(sacct -nXP -o State -j "$1" | cut -d' ' -f1 | sort -u)" = "$2" ]; }
step_is() { sacct -nP -o JobID,State -j "$1" | grep -q "^$1.batch|$2"; }
fields() { scontrol show "$1" "$2" | tr ' ' '\n' | grep -E "^($3)="; }
# Each scheduler has a scale of its own, and the two run in different folders on different hosts.
job() { scontrol show job "$@" | sed -E "s/\b(Priority|Sid)=[^ ]*/\1=/g"; }

t sinfo
t sinfo -N
t sinfo -s
t sinfo -h -p short
t sinfo -o '%P %R %a %l %D %t %T %N %c %m %f %G %C %F %A %E'
t sinfo -N -o '%10N|%.6c|%.8m|%10T|%P'
t sinfo -h -o %P
t sinfo -h -o '%N %T'
t sinfo -t alloc
t sinfo -R
t bash -c 'sinfo -l | tail -n +2'
t bash -c 'sinfo -Nl | tail -n +2'
t squeue
t sacct

cat >job.sh <<'END'
#!/bin/bash
#SBATCH --job-name=a-rather-long-name --cpus-per-task=2 --mem=512M --time=10
#SBATCH --comment=noted
echo "$SLURM_JOB_ID $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK $SLURM_MEM_PER_NODE $1"
END
t sbatch job.sh first
t sbatch --parsable -J bad --wrap 'echo oops >&2; exit 3'
t sbatch --parsable -J killed --wrap 'kill -9 $$'
t sbatch --parsable -J stopped --wrap 'touch stopped; sleep 600'
t sbatch --parsable -J dropped -H --wrap true
t sbatch --parsable -J long -t 1-2 --wrap 'sleep 600'
t sbatch --parsable -J held -H -p short -t 30 --mem 2G job.sh
t sbatch --parsable -J after -d afterok:6 --wrap true
t sbatch --parsable -J later -b 2099-01-01T00:00 -o later.out -e later.err --wrap true
t sbatch --parsable -J waiting -H -a 0-9%2 --wrap true
await test -e stopped
t scancel 4 5
for end in 1:COMPLETED 2:FAILED 3:FAILED 4:CANCELLED 5:CANCELLED 6:RUNNING 10:PENDING; do
    await is "${end%:*}" "${end#*:}"
done
for end in 1:COMPLETED 2:FAILED 3:CANCELLED 4:CANCELLED 6:RUNNING; do
    await step_is "${end%:*}" "${end#*:}"
done
# Slurm's accounting can know of an end while its queue still says COMPLETING.
await bash -c '[ -z "$(squeue -h -t CG)" ]'
await bash -c '[ "$(squeue -h -j 8,9 -o %r | sort | xargs)" = "BeginTime Dependency" ]'
t cat slurm-1.out slurm-2.out

timed squeue -S i
timed squeue -j 6,10
timed bash -c 'squeue -l -S i | tail -n +2'
t squeue -h -S i -o '%i %t %T %j %u %P %l %D %C %m %N %R %r %E %k %K %F %V'
t squeue -S -i -o '%.8i|%.3j|%12T|'
t squeue -r -j 10 -o '%i %K %T'
t squeue -h -j 10_3 -o '%i %T'
t squeue -h -S i -t pd -o %i
t squeue -h -t R,CG -u "$(id -un)" -o %i
t squeue -h --me -n held -o %i
t squeue -h -p short -o %i
t squeue -h -w node1 -o %i
t squeue -h -S i -t all -o '%i %t %T %l %C %m'
t squeue -h -j 1 -o '%i %T'
t squeue -h -j 1 -t all -o '%i %T'
t squeue -j 6 -O 'JobID,Name:8,State:.10,NumCPUs:|,TimeLimit'
t env SQUEUE_FORMAT='%i %j' squeue -j 6
loud squeue -j 999

t sacct -j 1,2,3,4,5,6,7
t sacct -o JobID,State,NodeList --parsable2 -j 1 -j 4 -j 6 -j 10
t sacct -X -p -j 1,7 --format=jobid,jobname,user,reqmem,timelimit,ncpus,nnodes,submit,start,end
t sacct -X -j 1,7 --format=jobid%5,jobname%-20,user,reqmem,reqcpus,timelimit,nodelist,submit,end
timed sacct -j 1,7 -o JobID,Elapsed,NTasks,User,ReqMem,Timelimit,TimelimitRaw,NNodes,UID,JobIDRaw
t sacct -b -j 2
t sacct -nX -j 10 -o JobID%20,State
t sacct -nXP --delimiter=, --name bad -o JobID,State,ExitCode
t sacct -nXP -S now-1hour -E now -s F -o JobID
t sacct -nXP -j 1 -o WorkDir
t sacct -j 999 -o JobID
t sacct -o Nonsense

timed job 6
timed job 7
timed job 2
timed job -o 9
t fields job 10 'JobId|ArrayJobId|ArrayTaskId|ArrayTaskThrottle|JobState|Reason'
loud scontrol show job 999
t fields node node1 'NodeName|CPUAlloc|CPUTot|Gres|RealMemory|AllocMem|State|Partitions|.*TRES'
t fields partition short 'PartitionName|Default|MaxTime|Nodes|State|TotalCPUs|TotalNodes|TRES'
t scontrol show hostnames 'n[1-3],m7'
t scontrol show hostlist n1,n2,n3,m7
t sinfo -o '%P %t %C'

t scontrol update JobId=8 Comment=changed
t scontrol release 7
t scontrol hold 9
await is 7 COMPLETED
t squeue -h -j 8 -o %k
t scancel -n after
t scancel '10_[0-4]'
t squeue -h -j 10 -o %i
t scancel --state=PENDING -u "$(id -un)"
t scancel 6
t scancel 1
t scancel 999
t scancel
await is 6 CANCELLED

t srun bash -c 'echo "$SLURM_JOB_ID $SLURM_NTASKS"; exit 4'
t bash -c 'echo piped | srun -n1 -u cat'
t srun --mpi none -c 2 sh -c 'echo $SLURM_CPUS_PER_TASK'
t sbatch -W --wrap 'exit 5'
t sbatch -W -o steps.out --wrap 'srun -o step-%j-%t.out -e %x.err sh -c "echo out; echo err >&2"; echo end'
t cat steps.out step-15-0.out wrap.err
t sbatch -p nowhere --wrap true
t sbatch --nonsense job.sh
t env SBATCH_JOB_NAME=from-env SBATCH_TIMELIMIT=7 sbatch -H job.sh
t squeue -h -n from-env -o '%j %l'
t scancel -n from-env
t sbatch -W -J sweep -a 1-3 --wrap 'echo "$SLURM_ARRAY_TASK_ID"; [ "$SLURM_ARRAY_TASK_ID" != 2 ]'
for end in 1:COMPLETED 2:FAILED 3:COMPLETED; do
    await is "17_${end%:*}" "${end#*:}"
    await step_is "17_${end%:*}" "${end#*:}"
done
t cat slurm-17_2.out
t sacct -P -j 17 -o JobID,JobName,State,ExitCode

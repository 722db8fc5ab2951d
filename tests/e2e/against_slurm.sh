#!/bin/bash
# Usage: against_slurm.sh slurm|dsec, in an empty folder.
#
# Submits every case at once, waits until nothing more will happen, and leaves in the file `ends` a
# line NAME|INDEX|STATE|REASON for each task. A task that runs when it shouldn't fails, so the
# states tell of the order too.
# shellcheck disable=SC2016  # The tasks expand their own variables.
set -euo pipefail

if [ "$1" = slurm ]; then
    submit=sbatch queue=squeue cancel=scancel control=scontrol pause=suspend
    all_tasks() { squeue -h -r -t all -o '%j|%K|%T|%r'; }
else
    submit=dsub queue=dq cancel=dcancel control=dctl pause=pause
    all_tasks() { dacct -n --csv --columns name,index,state,reason | tr , '|'; }
fi
declare -A id

# job NAME COMMAND [FLAGS]
job() {
    id[$1]=$("$submit" --parsable -o /dev/null -J "$1" "${@:3}" --wrap "$2") ||
        echo "$1||REFUSED|" >>ends
}
count() { "$queue" -h -r "$@" | wc -l; }
await() { until "$@"; do sleep 0.5; done; }
has_ended() { [ "$(count -j "${id[$1]}")" = 0 ]; }
is() { [ "$(count -j "${id[$1]}" -t "$2")" != 0 ]; }

# What takes a minute comes first.
job timeout 'sleep 600' -t 1
job within-limit 'sleep 5' -t 1
job warned 'trap "exit 0" USR1; sleep 600 & wait' -t 1 --signal B:USR1@40
job long 'touch long.started; sleep 600'
job after-delay "[ \$(date +%s) -ge $(($(date +%s) + 55)) ]" -d "after:${id[long]}+1"
for kind in afterok afternotok afterany; do
    job "$kind-timeout" true -d "$kind:${id[timeout]}"
done

# These are held until all that depends on them is queued.
job ok 'sleep 1; touch ok.done' -H
job bad 'sleep 1; touch bad.done; exit 3' -H
job killed 'touch killed.done; kill -9 $$' -H
job dropped true -H
job stopped 'touch stopped.done; sleep 600' -H
job good-array 'sleep $SLURM_ARRAY_TASK_ID; touch good-array.$SLURM_ARRAY_TASK_ID' -H -a 0-2
job mixed-array 'sleep 1; touch mixed.$SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID != 1 ]' -H -a 0-2
job held true -H
job held-array true -H -a 0-2

for kind in afterok afternotok afterany; do
    for first in ok bad killed stopped; do
        job "$kind-$first" "[ -e $first.done ]" -d "$kind:${id[$first]}"
    done
    job "$kind-dropped" true -d "$kind:${id[dropped]}"
    job "$kind-held" true -d "$kind:${id[held]}"
    job "$kind-good-array" '[ -e good-array.2 ]' -d "$kind:${id[good-array]}"
    job "$kind-mixed-array" '[ -e mixed.1 ]' -d "$kind:${id[mixed-array]}"
    job "$kind-good-task" '[ -e mixed.0 ]' -d "$kind:${id[mixed-array]}_0"
    job "$kind-bad-task" '[ -e mixed.1 ]' -d "$kind:${id[mixed-array]}_1"
done
job after-running '[ -e released ]' -d "after:${id[stopped]}"
job after-dropped '[ -e released ]' -d "after:${id[dropped]}"
job after-held true -d "after:${id[held]}"
job after-array '[ -e released ]' -d "after:${id[good-array]}"
job after-part-of-array true -d "after:${id[held-array]}"
job bare-id '[ -e bad.done ]' -d "${id[bad]}"
job whole-array '[ -e good-array.2 ]' -d "afterok:${id[good-array]}_*"
job range '[ -e good-array.2 ]' -d "afterok:${id[good-array]}_[1-2]"
job corr '[ -e mixed.$SLURM_ARRAY_TASK_ID ]' -a 0-2 -d "aftercorr:${id[mixed-array]}"
job corr-held true -a 0-2 -d "aftercorr:${id[held-array]}"
job corr-wider true -a 2-3 -d "aftercorr:${id[good-array]}"
job corr-of-no-array '[ -e ok.done ]' -a 0-1 -d "aftercorr:${id[ok]}"
job corr-from-no-array '[ -e good-array.2 ]' -d "aftercorr:${id[good-array]}"
job all-met '[ -e ok.done ] && [ -e bad.done ]' -d "afterok:${id[ok]},afternotok:${id[bad]}"
job all-but-one true -d "afterok:${id[ok]}:${id[bad]}"
job all-failed-or-waiting true -d "afterok:${id[bad]}:${id[held]}"
job any-met '[ -e ok.done ]' -d "afterok:${id[bad]}?afterok:${id[ok]}?afterok:${id[held]}"
job any-waiting true -d "afterok:${id[bad]}?afterok:${id[held]}"
job any-failed true -d "afterok:${id[bad]}?afternotok:${id[ok]}"
job chain '[ -e ok.done ]' -d "afterok:${id[afterok-ok]}"
job chain-stuck true -d "afterany:${id[afterok-bad]}"
job on-nothing true -d afterok:999999
job no-kind true -d "afterwards:${id[ok]}"
job both-separators true -d "afterok:${id[ok]},afterok:${id[bad]}?afterok:${id[held]}"
job empty-dependency true -d ''

for turn in 1 2 3; do
    job single "mkdir single && sleep 1 && [ \$(ls | grep -c ^turn) = $((turn - 1)) ] &&
        touch turn$turn && rmdir single" -d singleton
done
job blocked-single true -H
job blocked-single true -d singleton

take_a_slot='for slot in 1 2; do mkdir slot$slot && sleep 1 && rmdir slot$slot && exit; done; exit 1'
job throttled "$take_a_slot" -a 0-5%2
job stuck-throttle 'sleep 600' -a 0-1%1

soon=$(($(date +%s) + 10))
job begin-relative "[ \$(date +%s) -ge $soon ]" -b now+11
job begin-absolute "[ \$(date +%s) -ge $soon ]" -b "$(date -d "@$soon" +%FT%T)"
job begin-past true -b 2020-01-01
job begin-ahead true -b now+2days
job begin-and-held true -H -b now+2days
job begin-and-dependency true -b now+2days -d "afterok:${id[held]}"
job begin-nonsense true -b soon

job lifted-begin '[ -e released ]' -b now+2days
job lifted-dependency '[ -e released ]' -d "afterok:${id[held]}"
job added-dependency true -H
job no-partition true -p nowhere
job no-feature true -C nothing
job no-gres true --gres nothing:1
job suspended 'sleep 600'
job resumed 'until [ -e resumed ]; do sleep 1; done'

touch released
"$control" update "JobId=${id[lifted-begin]}" StartTime=now
"$control" update "JobId=${id[lifted-dependency]}" Dependency=
"$control" update "JobId=${id[added-dependency]}" "Dependency=afterok:${id[bad]}"
for name in ok bad killed stopped good-array mixed-array added-dependency; do
    "$control" release "${id[$name]}"
done
"$control" release "${id[held-array]}_1"
"$cancel" "${id[dropped]}"
await test -e stopped.done
"$cancel" "${id[stopped]}"
for name in suspended resumed; do
    await is "$name" RUNNING
    "$control" "$pause" "${id[$name]}"
done
"$control" resume "${id[resumed]}"
touch resumed

await has_ended ok
await has_ended bad
for kind in afterok afternotok; do
    job "$kind-ended-ok" true -d "$kind:${id[ok]}"
    job "$kind-ended-bad" true -d "$kind:${id[bad]}"
done

job last true -d "afterany:${id[afternotok-timeout]}:${id[afterany-timeout]}:${id[after-delay]}"
until has_ended last; do sleep 2; done
all_tasks >>ends

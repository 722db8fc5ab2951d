#!/bin/sh
# srun inside a host job. The job is one task on one node, so this just runs the command.
one() {
    [ "$2" = 1 ] && return
    echo "srun: $1 $2: a DSec task is one process group on one node; use an array" >&2
    exit 1
}
refuse() {
    echo "srun: $1 is not supported inside a DSec task" >&2
    exit 1
}
# Sets $file to a pattern, with its symbols filled in.
expand() {
    rest=$1 file=
    while [ "${rest#*%}" != "$rest" ]; do
        file=$file${rest%%%*} rest=${rest#*%}
        width=${rest%%[!0-9]*}
        rest=${rest#"$width"}
        symbol=${rest%"${rest#?}"} rest=${rest#?}
        case $symbol in
        A) value=${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID} ;;
        a) value=${SLURM_ARRAY_TASK_ID:-0} ;;
        j) value=$SLURM_JOB_ID ;;
        J) value=$SLURM_JOB_ID.0 ;;
        n | s | t) value=0 ;;
        N) value=$SLURMD_NODENAME ;;
        u) value=$SLURM_JOB_USER ;;
        x) value=$(printf %s "$SLURM_JOB_NAME" | tr / _) ;;
        %) value=% ;;
        *) value=%$width$symbol ;;
        esac
        case $value in
        '' | *[!0-9]*) ;;
        *) while [ ${#value} -lt "${width:-0}" ] && [ ${#value} -lt 10 ]; do value=0$value; done ;;
        esac
        file=$file$value
    done
    file=$file$rest
    [ "$file" != none ] || file=/dev/null
}
# The same for a file to write, which is emptied unless the mode is to append.
prepare() {
    expand "$1"
    [ "${mode#a}" != "$mode" ] || : >"$file"
}
input='' output='' error='' mode=${SLURM_OPEN_MODE:-t}
# A flag that takes a value, given as two words or as one.
apply() {
    case $1 in
    -n | --ntasks | -N | --nodes | --ntasks-per-node) one "$1" "$2" ;;
    -D | --chdir) cd -- "$2" || exit ;;
    -i | --input) input=$2 ;;
    -o | --output) output=$2 ;;
    -e | --error) error=$2 ;;
    --open-mode) mode=$2 ;;
    --export) [ "$2" = ALL ] || refuse "$1 $2" ;;
    esac
}
while [ $# -gt 0 ]; do
    case $1 in
    --) shift; break ;;
    --multi-prog) refuse "$1" ;;
    --*=*) apply "${1%%=*}" "${1#*=}" ;;
    -[AcCDeiGJmnNopqtwx] | --account | --chdir | --constraint | --cpu-bind | --cpus-per-task | \
        --distribution | --error | --exclude | --export | --gpus | --gres | --hint | --input | \
        --job-name | --mem | --mem-per-cpu | --mpi | --nodelist | --nodes | --ntasks | \
        --ntasks-per-node | --open-mode | --output | --partition | --qos | --threads-per-core | \
        --time)
        [ $# -gt 1 ] || { echo "srun: $1 needs a value" >&2; exit 1; }
        apply "$1" "$2"
        shift
        ;;
    -[DeinNo]?*) apply "${1%"${1#-?}"}" "${1#-?}" ;;
    -*) ;;
    *) break ;;
    esac
    shift
done
[ $# -gt 0 ] || { echo "srun: no command given" >&2; exit 1; }
[ -z "$input" ] || [ "$input" = all ] || { expand "$input" && exec <"$file"; }
[ -z "$output" ] || [ "$output" = all ] || { prepare "$output" && exec >>"$file"; }
error=${error:-$output}
[ -z "$error" ] || [ "$error" = all ] || { prepare "$error" && exec 2>>"$file"; }
exec "$@"

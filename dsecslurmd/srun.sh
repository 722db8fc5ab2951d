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
# A flag that takes a value, given as two words or as one.
apply() {
    case $1 in
    -n | --ntasks | -N | --nodes | --ntasks-per-node) one "$1" "$2" ;;
    -D | --chdir) cd -- "$2" || exit ;;
    -o | --output | -e | --error | -i | --input) refuse "$1" ;;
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
        --ntasks-per-node | --output | --partition | --qos | --threads-per-core | --time)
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
exec "$@"

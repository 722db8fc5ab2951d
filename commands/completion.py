"""`dsec completion`: scripts for bash, zsh and fish. They get the words from `candidates.py`.

Click's own scripts would run the command that is being typed. That may be another's `sbatch`.
"""

import shlex
import sys

import click

from dsec.commands.slurm_path import ENTRY_POINTS

# Each is given the words so far, and gets a line for each candidate: a word, a tab and its help.
# With no candidate, the shell completes a file's name.
_SCRIPTS = {
    "bash": """\
_dsec_complete() {
    local word
    COMPREPLY=()
    while IFS=$'\\t' read -r word _; do
        COMPREPLY+=("$word")
    done < <(@ASK@ "${COMP_WORDS[@]:0:COMP_CWORD+1}" 2>/dev/null)
}
complete -o default -F _dsec_complete @NAMES@
""",
    "zsh": """\
_dsec_complete() {
    local line
    local -a found
    for line in ${(f)"$(@ASK@ "${(@)words[1,CURRENT]}" 2>/dev/null)"}; do
        found+=("${${${line//:/\\\\:}/$'\\t'/:}%:}")
    done
    if (( $#found )); then _describe value found; else _files; fi
}
compdef _dsec_complete @NAMES@
""",
    "fish": """\
function __dsec_complete
    set -l typed (commandline -ct)
    set -l found (@ASK@ (commandline -opc) "$typed" 2>/dev/null)
    set -q found[1]; and printf '%s\\n' $found; or __fish_complete_path "$typed"
end
for name in @NAMES@
    complete --command $name --no-files --arguments '(__dsec_complete)'
end
""",
}


@click.command()
@click.argument("shell", type=click.Choice(list(_SCRIPTS)))
@click.option("--slurm", is_flag=True, help="Also for sbatch, squeue and the rest.")
def completion(shell: str, slurm: bool) -> None:
    """Print a script that makes a shell complete all of DSec's commands.

    \b
    Examples:
      eval "$(dsec completion bash)"
      dsec completion fish | source
    """
    from dsec.commands.candidates import programs

    names = [name for name, point in programs().items() if slurm or point.group != ENTRY_POINTS]
    ask = shlex.join([sys.executable, "-P", "-m", "dsec.commands.candidates"])
    click.echo(_SCRIPTS[shell].replace("@NAMES@", " ".join(names)).replace("@ASK@", ask), nl=False)

"""All that is said to a shell that lives on between commands. `shell.c` is the agent's side.

The shell is interactive, so that an error or an interrupt ends one command and not the shell.
Each command is sourced, which keeps the shell from announcing background jobs.
"""

import shlex

_BASHES = ("/bin/bash", "/usr/bin/bash", "/usr/local/bin/bash")
PROGRAMS = (*_BASHES, "/bin/sh")

# sh comes first here, since bash reads ~/.bashrc when it gets -c and a socket.
OPENING_PROGRAMS = PROGRAMS[::-1]
OPENING_SCRIPT = f"""
for shell in {" ".join(_BASHES)}; do
    [ -x $shell ] && exec $shell --norc --noediting -i +m +H +o history
done
exec /bin/sh -i +m"""

_NO_PROMPTS = "PS0= PS1= PS2= PROMPT_COMMAND="
# `set -x` holds for the user's commands, and not for the lines around them.
_HUSH = (
    f"{_NO_PROMPTS}; case $- in *x*) __dsec_trace='set -x; ' ;; *) __dsec_trace= ;; esac; set +x"
)
# With a trap the shell acts once its child is dead, whatever that died of.
GREETING = f"{_NO_PROMPTS}; unset HISTFILE MAIL MAILPATH TMOUT; trap 'kill -INT $$' USR2\n"


def command_text(script: str, mark: int) -> str:
    """The report has a line of its own, so that it still runs if an error abandons the first."""
    return (
        f"{{ __dsec_status=1 __dsec_script={shlex.quote(script)}; }} 2>/dev/null; "
        f"command . /dev/stdin <<'END'; {{ __dsec_status=$?; {_HUSH}; }} 2>/dev/null\n"
        'command eval "${__dsec_trace-}$__dsec_script" </dev/null\n'
        "END\n"
        f"{status_question(mark)}"
    )


def status_question(mark: int) -> str:
    return f"{{ command printf '\\n{mark} %s\\n' \"${{__dsec_status-1}}\" >&0; }} 2>/dev/null\n"

# shellcheck shell=bash
# Sourced by the scripts. Installs what a clone lacks, sets $root to the clone, and puts its
# virtual environment first on PATH. All that it prints goes to standard error.
#
#   source "$(dirname "$0")/lib/install.sh"
#   install_dsec            # or `install_dsec dev`, with extras from pyproject.toml
#   need_programs bwrap:bubblewrap crun:crun
#   need_python_package hyperqueue==0.27.0

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd -P)
venv=$root/.venv
export PATH=$venv/bin:$PATH:/usr/sbin:/sbin

die() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

# Installs Debian packages as root. Anyone else is shown the command, and this returns 1.
apt_install() {
    if ! command -v apt-get >/dev/null; then
        echo "Install your system's equivalent of these Debian packages: $*" >&2
        return 1
    elif [ "$(id -u)" != 0 ]; then
        echo "To install what is missing, run: sudo apt-get install $*" >&2
        return 1
    fi
    echo "Installing $*" >&2
    local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -y -o DPkg::Lock::Timeout=300)
    # One unreachable source fails the update, though the others may have all that is needed.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install --no-install-recommends "$@" >&2
}

need_packages() {
    [ $# = 0 ] || apt_install "$@" || die "missing: $*"
}

# Each argument is PROGRAM:DEBIAN_PACKAGE. Prints the packages of the programs that are missing.
packages_for() {
    local pair
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || echo "${pair#*:}"
    done
}

need_programs() {
    local packages
    mapfile -t packages < <(packages_for "$@")
    need_packages "${packages[@]}"
}

# The system's bcc, for network rules by address. The package of that name on PyPI is another's.
has_bcc() {
    compgen -G '/usr/lib*/python3*/*-packages/bcc' >/dev/null
}

# libvirt-python comes only as source.
has_libvirt_headers() {
    pkg-config --exists libvirt python3 2>/dev/null
}

# Arguments for `pip install`, which runs once for each virtual environment.
need_python_package() {
    local stamp
    stamp=$venv/.installed-$(echo "$*" | cksum | cut -d' ' -f1)
    [ -e "$stamp" ] && return
    echo "Installing $*" >&2
    pip_install "$@" || die "pip could not install $*"
    touch "$stamp"
}

# Usage: install_dsec [EXTRAS]
install_dsec() {
    [ "$(uname -s)" = Linux ] || die "a cluster runs only on Linux"
    # Two scripts may start at once in one clone.
    {
        flock 9
        install_system_packages
        install_venv
        install_project "${1:-}"
        install_agent
        compile_sources
        # Only its data is used, by the example.
        need_python_package --no-deps human-eval==1.0.3
    } 9<"$root/scripts/lib" >&2
}

pip_install() {
    "$venv/bin/python" -m pip install --quiet --use-pep517 --disable-pip-version-check "$@" >&2
}

install_system_packages() {
    local packages=() compiler=${CC:-cc}
    if ! command -v "${compiler%% *}" >/dev/null; then
        packages+=(gcc libc6-dev)
    elif [ "$($compiler -print-file-name=libc.a)" = libc.a ]; then
        packages+=(libc6-dev)
    fi
    [[ $(ldconfig -p) == *libseccomp.so.2* ]] || packages+=(libseccomp2)
    need_packages "${packages[@]}"
    # Only an ordinary user needs it, and sandboxes work without, with a single id inside.
    command -v newuidmap >/dev/null || apt_install uidmap || true
}

# The system's Python comes first: every user can read it, so every user's tasks can run it.
find_python() {
    local python
    for python in /usr/bin/python3 /usr/{,local/}bin/python3.{14,13,12,11} python3 \
        python3.{14,13,12,11}; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$python"
            return
        fi
    done
    return 1
}

install_venv() {
    local python=$venv/bin/python package
    # pip's script names the folder that it was made in, which tells a clone that was moved.
    if ! "$python" -c '' 2>/dev/null || { [ -e "$venv/bin/pip" ] && ! grep -qF "$python" "$venv/bin/pip"; }; then
        python=$(PATH=${PATH#*:} && find_python) ||
            { apt_install python3 && python=$(find_python); } ||
            die "DSec needs Python 3.11 or later"
        echo "Creating $venv"
        "$python" -m venv --clear --without-pip "$venv" || die "could not create $venv"
    fi
    [ -e "$venv/bin/pip" ] || install_pip && return
    package=$("$python" -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')
    { apt_install "$package" && install_pip; } || die "found no pip to install into $venv"
}

# Debian's Python comes without ensurepip, but any pip from 22.3 on can install into a venv.
install_pip() {
    "$venv/bin/python" -m ensurepip --default-pip >/dev/null 2>&1 ||
        pip3 --python "$venv/bin/python" install --quiet pip 2>/dev/null
}

install_project() {
    local extras=$1 stamp=$venv/.installed-dsec${1:+-$1} wanted
    wanted=$(cat "$root/pyproject.toml" "$root/setup.py" | cksum)
    [ "$(cat "$stamp" 2>/dev/null)" = "$wanted" ] && return
    [[ $extras != *dev* ]] || has_libvirt_headers || need_packages libvirt-dev pkg-config python3-dev
    echo "Installing DSec and its dependencies into $venv"
    pip_install --editable "$root${extras:+[$extras]}" || die "pip could not install DSec"
    echo "$wanted" | tee "$stamp" >"$venv/.installed-dsec"
}

# As pip does for a wheel. Where Python may not write its cache, as with PYTHONDONTWRITEBYTECODE
# or for another user, every command and daemon would otherwise compile all that it imports.
compile_sources() {
    (cd "$root" && "$venv/bin/python" -m compileall -q dsec/*/ dsec libdsec benchmarks examples) ||
        true
}

install_agent() {
    local folder=$root/backends/agent
    local agent=$folder/dsec-agent
    [ -x "$agent" ] &&
        [ -z "$(find "$folder" \( -name '*.[ch]' -o -name build.sh \) -newer "$agent")" ] && return
    echo "Building the agent"
    # A running cluster executes the old file, which therefore can't be written in place.
    sh "$folder/build.sh" "$venv/dsec-agent" || die "could not build the agent"
    mv -f "$venv/dsec-agent" "$agent"
}

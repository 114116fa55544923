# Sourced by the other scripts: moves to the root of the checkout and sets up virtual environments.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export PIP_DISABLE_PIP_VERSION_CHECK=1
python_version=$(< .python-version)

# use_environment [EXTRA]: put .venv on PATH, with the project and that extra installed in it.
use_environment() {
    # A copy of pyproject.toml marks a finished install, so an interrupted or outdated one is done again.
    local installed=".venv/installed-${1:-core}"
    if ! cmp -s pyproject.toml "$installed"; then
        echo "Installing streamsvm${1:+[$1]} into .venv" >&2
        [[ -x .venv/bin/pip ]] && has_required_version .venv/bin/python || create_environment .venv
        .venv/bin/python -m pip install --quiet --editable ".${1:+[$1]}"
        cp pyproject.toml "$installed"
    fi
    export PATH="$PWD/.venv/bin:$PATH"
}

create_environment() {
    local python=${PYTHON:-python$python_version}
    if ! has_required_version "$python"; then
        echo "streamsvm needs $python to be Python $python_version: run 'uv python install $python_version', or set PYTHON to such an interpreter." >&2
        exit 1
    fi
    "$python" -m venv --clear "$1"
}

has_required_version() {
    [[ $("$1" --version 2> /dev/null) == "Python $python_version".* ]]
}

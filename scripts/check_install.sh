#!/usr/bin/env bash
# Install the last commit as a stranger would, each way in a clean venv outside the checkout, and train with it.
#   scripts/check_install.sh [wheel] [sdist] [git] [system-mpi]     (the first three by default)
# system-mpi installs no MPI wheel, and uses the mpirun on PATH.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
[ $# -gt 0 ] || set -- wheel sdist git
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" source
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source > build.log
wheel=$(echo dist/*.whl) sdist=$(echo dist/*.tar.gz)

for way in "$@"; do
  launcher=(venv/bin/mpirun)
  case $way in
    wheel) package="${wheel}[mpich]" ;;
    sdist) package="${sdist}[mpich]" ;;
    git) package="decentsgd[mpich] @ git+file://localhost$repository" ;;
    system-mpi)
      package=$wheel launcher=(mpirun)
      if [[ $(mpirun --version) == *"Open MPI"* || $(mpirun --version) == *OpenRTE* ]]; then
        launcher+=(--oversubscribe --allow-run-as-root)
      fi ;;
    *) echo "error: no way to install called $way; choose from wheel, sdist, git and system-mpi" >&2; exit 2 ;;
  esac
  python3 -m venv --clear venv
  venv/bin/pip install --quiet --no-compile "$package"
  ls venv/lib/*/site-packages/decentsgd/py.typed > /dev/null
  timeout 600 "${launcher[@]}" -np 8 venv/bin/python -m decentsgd.train --graph graph0 --epochs 2 --out "run-$way"
  test -s "run-$way/model.pt"
  echo "$way: works"
done

#!/usr/bin/env bash
# Install the last commit as a stranger would, each way in a clean venv outside the checkout, and train with it.
#   scripts/check_install.sh [wheel] [sdist] [git] [no-mpi] [system-mpi]     (the first four by default)
# The last two install no MPI wheel: no-mpi runs under torchrun, and system-mpi uses the mpirun on PATH.
set -euo pipefail
repository=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
[ $# -gt 0 ] || set -- wheel sdist git no-mpi
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

git clone --quiet "$repository" source
python3 -m venv builder
builder/bin/pip install --quiet build
builder/bin/python -m build --outdir dist source > build.log
wheel=$(echo dist/*.whl) sdist=$(echo dist/*.tar.gz)

for way in "$@"; do
  launcher=(venv/bin/mpirun -np 8 venv/bin/python)
  case $way in
    wheel) package="${wheel}[mpich]" ;;
    sdist) package="${sdist}[mpich]" ;;
    git) package="decentsgd[mpich] @ git+file://localhost$repository" ;;
    no-mpi)
      package=$wheel launcher=(venv/bin/torchrun --master-addr 127.0.0.1 --local-addr 127.0.0.1 --nproc-per-node 4) ;;
    system-mpi)
      package=$wheel launcher=(mpirun -np 8)
      if [[ $(mpirun --version) == *"Open MPI"* || $(mpirun --version) == *OpenRTE* ]]; then
        launcher+=(--oversubscribe --allow-run-as-root)
      fi
      launcher+=(venv/bin/python) ;;
    *) echo "error: no way to install called $way; choose from wheel, sdist, git, no-mpi and system-mpi" >&2; exit 2 ;;
  esac
  python3 -m venv --clear venv
  venv/bin/pip install --quiet --no-compile "$package"
  ls venv/lib/*/site-packages/decentsgd/{py.typed,algorithms/mean/kernels/_compiled.abi3.so} > /dev/null
  timeout 600 "${launcher[@]}" -m decentsgd.train --out "images-$way"
  timeout 600 "${launcher[@]}" -m decentsgd.train --task language --traffic 0.01 --steps 20 --out "text-$way"
  venv/bin/python -m decentsgd.plan --graph graph0 > /dev/null
  test -s "images-$way/model.pt" -a -s "text-$way/model.pt"
  echo "$way: works"
done

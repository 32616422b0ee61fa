#!/usr/bin/env bash
# Start a program under Open MPI or MPICH. RANKS counts the ranks of all machines: one a GPU.
#
#   RANKS=2 launch/mpirun.sh launch/train.py configs/digits.yaml
#   RANKS=16 MPIRUN="mpirun --hostfile hosts" launch/mpirun.sh -m syncnorm check
#
# Give each line of the hostfile its number of GPUs: `gpu01 slots=8`, or for MPICH `gpu01:8`.
set -euo pipefail
: "${1:?give a program and its arguments}"

# By its full path, since other machines' shells haven't activated this environment.
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
read -ra mpirun <<<"${MPIRUN:-mpirun}"
# mpi4py's runner ends the whole job when one rank calls sys.exit with an error.
runner=()
if "$python" -c 'import mpi4py' 2>/dev/null; then runner=(-m mpi4py); fi
# Open MPI takes no variable to other machines unasked. Left out are those that describe this
# machine, and those that MPIRUN names itself.
forwarded=()
for name in $(compgen -e); do
  case $name in
    CUDA_VISIBLE_DEVICES | NCCL_HOSTID) ;;
    MASTER_* | SYNCNORM_* | NCCL_* | GLOO_* | CUDA_* | CUBLAS_* | CUDNN_* | TORCH* | PYTORCH_* | \
      PYTHON* | MPI4PY_* | OMP_NUM_THREADS | PATH | LD_LIBRARY_PATH | CXX)
      [[ ${mpirun[*]} =~ [\ \;]${name}[\ =] ]] || forwarded+=("$name=${!name}") ;;
  esac
done
# Bound to one core, as Open MPI would have it, a rank starves its data loaders.
exec "${mpirun[@]}" -n "${RANKS:?set it to the number of ranks}" --bind-to none \
  env "${forwarded[@]}" "$python" "${runner[@]}" "$@"

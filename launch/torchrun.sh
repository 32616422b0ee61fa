#!/usr/bin/env bash
# Start a program under torchrun, one rank a GPU. On several machines, run this on each.
#
#   launch/torchrun.sh launch/train.py configs/digits.yaml
#   NODES=2 HEAD=gpu01:29400 launch/torchrun.sh -m syncnorm check
#
# RANKS: ranks a machine. RESTARTS: how often to start again after a rank fails.
set -euo pipefail
: "${1:?give a program and its arguments}"

rendezvous=(--standalone --local-addr 127.0.0.1)
if [[ ${NODES:-1} != 1 ]]; then
  rendezvous=(--nnodes "$NODES" --rdzv-backend c10d --rdzv-id "${JOB:-syncnorm}"
    --rdzv-endpoint "${HEAD:?set it to HOST:PORT, for one of the machines and a free port there}")
fi
exec "${PYTHON:-python3}" -m torch.distributed.run "${rendezvous[@]}" \
  --nproc-per-node "${RANKS:-auto}" --max-restarts "${RESTARTS:-0}" "$@"

#!/usr/bin/env bash
# Makes the figures of docs/results.md in runs/results, one run at a time:
#
#   scripts/results.sh poker 2s3z    # these parts, which are the functions under "The parts"
#   scripts/results.sh               # all of them, which takes half a day on one core
#
# Running it again finishes what is missing. Needs the environment of `make test` on the PATH.
set -euo pipefail
cd "$(dirname "$0")/.."
out=runs/results

sweep() { # FOLDER, then the words of mappo sweep
  mappo sweep "${@:2}" --jobs 1 --out "$out/$1"
}
three() { # FOLDER, then a preset and keys: three seeds on one core
  sweep "$1" "$2" threads=1 rollout.workers=0 --seeds 3 "${@:3}"
}
battle() { # MAP STEPS
  three "benchmarks/$1" smax "env.id=smax/$1" "steps=$2" seed=40 --greedy --episodes 1000
}
simulator() { # FOLDER, then keys and the words of mappo sweep
  sweep "simulators/$1" threads=1 --seeds 3 "${@:2}"
}

# The parts

2s3z() { battle 2s3z 5e5; }
3s_vs_5z() { battle 3s_vs_5z 2e6; }
smacv2_5_units() { battle smacv2_5_units 4e6; }
smacv2_10_units() { battle smacv2_10_units 6e6; }
5m_vs_6m() { battle 5m_vs_6m 5e6; }
3s5z_vs_3s6z() { battle 3s5z_vs_3s6z 3e6; }
27m_vs_30m() { battle 27m_vs_30m 6e5; }

kitchens() {
  for layout in forced_coord counter_circuit; do
    three benchmarks/$layout overcooked env.kwargs.layout=$layout steps=5e6 seed=40 --episodes 32
  done
}

robots() { # in which each agent sees the whole state
  for robot in HalfCheetah-2x3 Ant-4x2; do
    three benchmarks/$robot mamujoco env.id=scripts/whole_state.py:WholeState env.kwargs.robot=$robot \
      seed=40 --episodes 100
  done
}

spread() {
  local mpe2=env.id=mpe/simple_spread-v4
  three presets/spread spread seed=40 --greedy --episodes 300 --eval $mpe2
  three presets/spread-best spread-best seed=40 --greedy --episodes 500 --eval $mpe2
  for player in random scripts/scripted.py:spread; do
    mappo eval $out/presets/spread/seed-40 --episodes 500 $mpe2 fixed.agent=$player
  done
}

poker() {
  three games/kuhn poker env.id=open_spiel/kuhn_poker steps=12e6 seed=40 --episodes 0
  three games/leduc poker seed=40 --episodes 0
  python scripts/exploitability.py $out/games/kuhn/seed-4?
  python scripts/exploitability.py $out/games/leduc/seed-4?
}

pogema() { # in the environment that `make test` builds for it
  simulator pogema env.id=scripts/pathfinding.py:make env.python=.venv/pogema steps=1e6 seed=41 --episodes 500
  .venv/pogema/bin/python scripts/pathfinding.py
}

cologne() { # which also needs sumo-rl, libsumo and eclipse-sumo
  local city=scripts/traffic.py
  simulator cologne env.id=$city:Cologne8 env.pad=true steps=2e5 seed=40 --episodes 0 \
    "env.metrics=[system_total_waiting_time,system_total_stopped]"
  for run in "$out"/simulators/cologne/seed-4?; do mappo eval "$run" --episodes 10; done
  mappo eval $out/simulators/cologne/seed-40 --episodes 10 fixed.agent=$city:LongestQueueFirst
}

pistonball() {
  simulator pistonball env.id=butterfly/pistonball env.resize=32 env.stack=2 env.repeat=3 steps=12000 seed=40 --episodes 30
}

connector() { # as Sable's paper sets it up
  simulator connector env.id=jumanji/Connector env.kwargs.time_limit=100 \
    env.kwargs.generator=LegacyRandomWalkGenerator steps=5e6 seed=40 --episodes 1000
}

untuned() { # which also needs gym-invmgmt and stable-baselines3
  local suite=(python scripts/suite.py --out "$out/suite" --against 5dd3adc)
  "${suite[@]}" spread foraging warehouse cheetah overcooked smax leduc --seeds 10 11 12
  "${suite[@]}" cartpole acrobot pendulum lander inventory speaker-listener crowd recall tictactoe \
    rock-paper-scissors --seeds 30 31 32 --peer
  "${suite[@]}" aside --seeds 10 11 12 --search
}

all=(untuned pogema cologne pistonball connector 2s3z 3s_vs_5z 3s5z_vs_3s6z smacv2_5_units
  smacv2_10_units 5m_vs_6m 27m_vs_30m kitchens robots poker spread)
for part in "$@"; do
  if [[ " ${all[*]} " != *" $part "* ]]; then
    echo "There is no part $part. Choose from: ${all[*]}" >&2
    exit 2
  fi
done
for part in "${@:-${all[@]}}"; do "$part"; done

# Pipelines, subshells, a job in the background, process substitution and a trap.
set -eu
file=numbers-${OMPI_COMM_WORLD_RANK:-$$}
trap 'echo "caught a signal"' USR1
seq 200 | sort -rn | head -n 3 >"$file" &
wait $!
kill -USR1 $$
sleep 600 &
kill $!
wait $! 2>/dev/null || echo "the sleeper gave $?"
echo "$(paste -sd+ "$file") and $(cat <(cd / && pwd))"

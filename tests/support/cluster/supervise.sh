#!/bin/bash
# supervise.sh HOME: runs a cluster until standard input ends, then removes every trace of it.
# Standard input ends however the caller dies, so even a killed test leaves nothing behind.
set -eu
home=$1
name=$(basename "$home")

# The cluster's cgroups are below ours, so our limits hold for it. Version 2 allows no limits
# below a cgroup that has processes, so there it is beside ours, at the top.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    echo "/sys/fs/cgroup/$name"
else
    while IFS=: read -r _ controllers path; do
        [ -z "$controllers" ] || echo "/sys/fs/cgroup/${controllers#name=}${path%/}/$name"
    done </proc/self/cgroup
fi >"$home/cgroups"

remove() {
    set +e
    # The end of a pid namespace's first process ends all the others, and with them every mount.
    kill -KILL "$cluster"
    while read -r cgroup; do
        for _ in $(seq 600); do
            [ -d "$cgroup" ] || break
            find "$cgroup" -depth -type d -delete 2>/dev/null || sleep 0.1
        done
    done <"$home/cgroups"
    rm -rf "$home"
}

unshare --net --mount --pid --uts --ipc --fork --kill-child --mount-proc \
    "$(dirname "$0")/control_plane.sh" "$home" </dev/null >"$home/start.log" 2>&1 &
cluster=$!
disown # or bash would report its death
trap remove EXIT
echo "$cluster" >"$home/pid"
cat >/dev/null

#!/bin/sh
# PID 1 of a lab: makes the private mounts, runs the command and reaps orphans.
# usage: sandbox.sh CGROUP2_MOUNT COMMAND...
set -eu

mount -t tmpfs -o mode=755 lab /run
mkdir -p /run/netns /run/lab/bpf /run/lab/cgroup
mount -t bpf bpf /run/lab/bpf
mount -t cgroup2 cgroup2 /run/lab/cgroup
# Hide the machine's root cgroup and protect module parameters, which no namespace covers.
mount --bind /run/lab/cgroup "$1"
mount --bind -o ro /sys/module /sys/module
ip link set lo up

shift
"$@"

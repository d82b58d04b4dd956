#!/bin/sh
# Makes an unpacked package look installed, in a mount namespace where nothing of the machine's can be written.
# It then waits, so that commands can enter the namespace.
# usage: unshare --mount confine.sh PACKAGE_ROOT
set -eu
root=$1

mount -t tmpfs -o mode=755 confined /run
for directory in etc usr; do
  mkdir -p "/run/upper/$directory" "/run/work/$directory"
done
# /lib is a link into /usr, but packages still ship files under it.
cp -a "$root/lib" /run/upper/usr/
for directory in etc usr; do
  mount -t overlay confined "/$directory" \
    -o "lowerdir=$root/$directory:/$directory,upperdir=/run/upper/$directory,workdir=/run/work/$directory"
done
mount -t tmpfs confined /tmp
mount -t tmpfs confined /var/log
mount --bind /proc/sys /proc/sys
for directory in /proc/sys /sys /; do
  mount -o remount,bind,ro "$directory"
done

echo confined
exec sleep infinity

#!/busybox sh
# shellcheck shell=dash
# PID 1 of a guest: makes the host's files its root, runs /job and powers off.
set -eu

/busybox mkdir -p /bin /host
/busybox ln -s /busybox /bin/busybox
/bin/busybox --install -s /bin
export PATH=/bin

for module in /modules/*; do insmod "$module"; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,msize=512000,cache=loose host /host
mount -t devtmpfs dev /host/dev
mount -t proc proc /host/proc
mount -t sysfs sys /host/sys
mount -t cgroup2 cgroup2 /host/sys/fs/cgroup
mount -t tmpfs run /host/run
ln -s /proc/self/fd /host/dev/fd
cp /busybox /job /host/run

# The guest kernel loads its modules from where they were unpacked.
grep '^export' /job >/exports
cat >/host/run/modprobe <<END
#!/bin/sh
$(cat /exports)
exec modprobe --dirname "\$KERNEL" "\$@"
END
chmod +x /host/run/modprobe
echo /run/modprobe >/host/proc/sys/kernel/modprobe

exec switch_root /host /run/busybox sh -c '
  /run/busybox stty -F /dev/ttyS1 raw
  { /bin/sh /run/job 2>&1; echo "job ended with $?" >/dev/console; } </dev/null | /run/busybox cat >/dev/ttyS1
  /run/busybox poweroff -f'

#!/bin/busybox sh
# A guest's first process: runs /script in /out, and leaves /out on the results disk.
export PATH=/bin HOME=/tmp
/bin/busybox --install -s /bin
mkdir -p /proc /sys /dev /tmp /out
chmod 1777 /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ip link set lo up
# Emulated interrupts are slow, and the kernel would answer by lowering the highest sampling rate.
echo 0 > /proc/sys/kernel/perf_cpu_time_max_percent
find /modules -name '*.xz' -exec unxz {} +
for module in /modules/*; do insmod "$module"; done

for mode in $(cat /modes); do ln -s "$(cat /workload)" "/bin/$mode"; done
if [ -e /test_pmu.ko ]; then
    copy_aux=$(grep -m 1 ' perf_output_copy_aux$' /proc/kallsyms | cut -d ' ' -f 1)
    insmod /test_pmu.ko copy_aux="0x$copy_aux" comms="$(tr ' ' , < /modes)"
fi

# The kernel revises the TSC's frequency once, a second into its life.
while grep -q tsc-early /sys/devices/system/clocksource/*/current_clocksource; do sleep 0.1; done

dmesg -r -c > /out/boot.log
cd /out
setsid cttyhack sh -e /script
echo $? > status
kill -KILL -1
dmesg -r > kernel.log
tar -cf /dev/vda .
sync
reboot -f

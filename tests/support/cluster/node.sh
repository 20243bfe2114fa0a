#!/bin/bash
# node.sh NUMBER: the first process of a node's namespaces. See control_plane.sh for the addresses.
set -eu
number=$1
if [ $# = 1 ]; then
    while read -r cgroup; do echo $$ >"$cgroup/node-$number/cgroup.procs"; done <cgroups
    exec unshare --cgroup "$0" "$number" in-its-cgroup
fi
trap 'touch ../failed' EXIT
cd "node-$number"
hostname "node-$number"

ip link set lo up
ip link set eth0 up
ip address add "10.99.0.1$number/24" dev eth0
ip route add default via 10.99.0.1
for directory in /run /var/log /var/lib /opt /dev/shm; do mount -t tmpfs tmpfs $directory; done

# The kubelet insists on these settings, which are the whole machine's, so it is shown plain files.
# Only the network's settings, which are this namespace's own, can be written.
mount --bind -o ro /proc/sys /proc/sys
mount --bind /proc/sys/net /proc/sys/net
mount -o remount,bind,rw /proc/sys/net
for setting in kernel/panic=10 kernel/panic_on_oops=1 vm/overcommit_memory=1 vm/panic_on_oom=0 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

# Mounted again, each hierarchy starts at this node's cgroup.
if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    umount /sys/fs/cgroup
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    mkdir /sys/fs/cgroup/system
    echo $$ >/sys/fs/cgroup/system/cgroup.procs
else
    umount --recursive /sys/fs/cgroup
    mount -t tmpfs tmpfs /sys/fs/cgroup
    while IFS=: read -r _ controllers _; do
        [ -n "$controllers" ] || continue
        top=/sys/fs/cgroup/${controllers#name=}
        mkdir "$top"
        mount -t cgroup -o "${controllers/name=/none,name=}" cgroup "$top"
    done </proc/self/cgroup
fi
mount --make-rshared /

mkdir cni
cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam":
    {"type": "host-local", "subnet": "10.100.$number.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
cat >containerd.toml <<END
version = 2
root = "$PWD/containerd"
grpc.address = "$PWD/containerd.sock"

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
restrict_oom_score_adj = true
disable_apparmor = true
cni = { bin_dir = "/usr/lib/cni", conf_dir = "$PWD/cni" }
END
cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix://$PWD/containerd.sock
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
protectKernelDefaults: true
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
# Nothing answers there, but with no address every pod would get a warning.
clusterDNS: [10.99.0.1]
volumePluginDir: $PWD/plugins
# A full disk must not cost the images, which cannot be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
# The default of a minute would only make the test of an eviction wait.
volumeStatsAggPeriod: 10s
END

containerd --config containerd.toml >containerd.log 2>&1 &
until [ -S containerd.sock ]; do sleep 0.1; done
kubelet --config kubelet.yaml --kubeconfig ../kubeconfig --root-dir "$PWD/kubelet" \
    --cert-dir "$PWD/certificates" --node-ip "10.99.0.1$number" >kubelet.log 2>&1

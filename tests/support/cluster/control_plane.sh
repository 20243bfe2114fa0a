#!/bin/bash
# control_plane.sh HOME: the first process of the cluster's namespaces.
#
# 10.99.0.1 is this host on a bridge with no way out, 10.99.0.1N is node N, and 10.100.N.0/24 has
# that node's pods. There is no kube-proxy or DNS. The one service that works is `kubernetes`,
# because this host also has its address, 10.98.0.1.
set -eu
here=$(dirname "$0")
cd "$1"
trap 'touch failed' EXIT

while read -r cgroup; do
    for directory in "$cgroup" "$cgroup"/{control,node-1,node-2}; do
        mkdir "$directory"
        if [ -e "$directory/cgroup.controllers" ]; then
            sed 's/[^ ]*/+&/g' "$directory/../cgroup.controllers" >"$directory/../cgroup.subtree_control"
        elif [ -e "$directory/cpuset.cpus" ]; then
            for file in cpuset.cpus cpuset.mems; do cat "$directory/../$file" >"$directory/$file"; done
        fi
    done
    echo $$ >"$cgroup/control/cgroup.procs"
done <cgroups

mount -t tmpfs tmpfs /run
ip link set lo up
ip address add 10.98.0.1/32 dev lo
ip link add name nodes type bridge
ip address add 10.99.0.1/24 dev nodes
ip link set nodes up
echo 1 >/proc/sys/net/ipv4/ip_forward

openssl genrsa -out accounts.key 2048
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=kubernetes -keyout api.key -out api.crt \
    -addext subjectAltName=IP:10.99.0.1,IP:10.98.0.1 \
    -addext keyUsage=digitalSignature,keyEncipherment,keyCertSign
token=$(openssl rand -hex 16)
echo "$token,admin,1,system:masters" >tokens.csv
cat >kubeconfig <<END
apiVersion: v1
kind: Config
current-context: private
contexts: [{name: private, context: {cluster: private, user: admin}}]
clusters: [{name: private, cluster: {server: "https://10.99.0.1", certificate-authority: $PWD/api.crt}}]
users: [{name: admin, user: {token: "$token"}}]
END

etcd --data-dir /run/etcd >etcd.log 2>&1 &
while :; do
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --secure-port 443 \
        --advertise-address 10.99.0.1 --service-cluster-ip-range 10.98.0.0/24 \
        --tls-cert-file api.crt --tls-private-key-file api.key \
        --token-auth-file tokens.csv --authorization-mode RBAC \
        --service-account-issuer private --service-account-key-file accounts.key \
        --service-account-signing-key-file accounts.key \
        --kubelet-preferred-address-types InternalIP >>kube-apiserver.log 2>&1 &
    echo $! >kube-apiserver.pid
    wait $! || true
    # A test holds this lock for as long as it wants the server to stay down.
    flock kube-apiserver.lock sleep 1
done &
until kubectl get --raw /readyz; do sleep 1; done

client=(--kubeconfig kubeconfig --leader-elect=false --secure-port 0)
kube-scheduler "${client[@]}" >kube-scheduler.log 2>&1 &
kube-controller-manager "${client[@]}" --root-ca-file api.crt --flex-volume-plugin-dir plugins \
    --service-account-private-key-file accounts.key >kube-controller-manager.log 2>&1 &

for number in 1 2; do
    node=node-$number
    mkdir "$node"
    ip netns add "$node"
    ip link add name "$node" master nodes up type veth peer name eth0 netns "$node"
    ip route add "10.100.$number.0/24" via "10.99.0.1$number"
    nsenter "--net=/run/netns/$node" unshare --mount --pid --uts --ipc --fork --mount-proc \
        "$here/node.sh" "$number" >"$node.log" 2>&1 &
done
until kubectl wait --for=condition=Ready node/node-1 node/node-2; do sleep 1; done
until kubectl get serviceaccount default; do sleep 1; done
touch ready
wait

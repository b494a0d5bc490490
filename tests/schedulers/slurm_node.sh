# A one-node Slurm with one GPU that is only a file. Runs in namespaces of its own, with $1 as scratch.
mount -t tmpfs -o mode=755 none /etc/slurm
cat >/etc/slurm/slurm.conf <<CONF
ClusterName=test
SlurmctldHost=node
SlurmUser=root
AuthInfo=socket=/run/munge.socket,cred_expire=5
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=$1/slurmctld.log
SlurmdLogFile=$1/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
NodeName=node CPUs=2 RealMemory=8000 Gres=gpu:1
PartitionName=all Nodes=node Default=YES State=UP
PartitionName=urgent Nodes=node PriorityTier=2 State=UP
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
CONF
echo "Name=gpu File=/dev/null" >/etc/slurm/gres.conf
echo "CgroupPlugin=cgroup/v1" >/etc/slurm/cgroup.conf
mkdir /run/slurmctld /run/slurmd
mungekey --create --keyfile=/run/munge.key
munged --force --socket=/run/munge.socket --key-file=/run/munge.key --pid-file=/run/munge.pid \
  --log-file=/run/munge.log --seed-file=/run/munge.seed
slurmctld
slurmd

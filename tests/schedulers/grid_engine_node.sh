# A one-node Grid Engine with a counter named gpu. Runs in namespaces of its own, with $1 as scratch.
export SGE_ROOT=/var/lib/gridengine SGE_CELL=default
common=$SGE_ROOT/default/common spool=/var/spool/gridengine
mount -t tmpfs none $common
mount -t tmpfs none $spool
mkdir -p $spool/qmaster/job_scripts $spool/spooldb $spool/execd
sed 's/sgeadmin/root/' /usr/share/gridengine/default-bootstrap >$common/bootstrap
echo node >$common/act_qmaster
/usr/share/gridengine/scripts/init_cluster $SGE_ROOT default $spool/spooldb root
sge_qmaster
until qconf -sconf >"$1/global" 2>/dev/null; do sleep 1; done

cd "$1"
sed -i 's/^min_\([ug]id\).*/min_\1 0/' global && qconf -Mconf global
qconf -ssconf | sed 's/^schedule_interval.*/schedule_interval 0:0:1/' >schedule && qconf -Msconf schedule
{ qconf -sc && echo "gpu gpu INT <= YES YES 0 0"; } >complexes && qconf -Mc complexes
qconf -as node
sge_execd
qconf -sq | sed -e 's/^qname.*/qname all.q/; s/^hostlist.*/hostlist node/; s/^pe_list.*/pe_list NONE/' \
  -e 's/^complex_values.*/complex_values gpu=1/; s/^load_thresholds.*/load_thresholds NONE/' \
  -e 's/^notify.*/notify 00:00:10/' >queue
qconf -Aq queue

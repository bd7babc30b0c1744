# Both must be on the node's own disk, and outside /tmp, which jobs may not share.
socket: /run/gitm/gitmd.sock
state_dir: /var/lib/gitm
ledger_url: sqlite:////var/lib/gitm/ledger.db

# Lets gitmd ask Slurm for each job's account, partition and limits, in the background.
# Where this file is absent, as on a configless node, gitmd reads /run/slurm/conf/slurm.conf.
slurm_conf: /etc/slurm/slurm.conf

# For one ledger across the cluster, in place of the ledger_url above:
# ledger_url: postgresql://gitm@db.example.org/gitm?passfile=/etc/gitm/pgpass&sslmode=require
# key_file: /etc/gitm/key

# metrics: 127.0.0.1:9464

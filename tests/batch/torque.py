"""A real Torque on the test cluster, with its spool folder in the usual place."""

import re
import time

from tests.batch.cluster import HEAD, Cluster, installation, wait_for

SPOOL = "/var/spool/torque"
_SETUP = """\
set server scheduling = true
set server scheduler_iteration = 2
set server keep_completed = 3600
set server allow_node_submit = true
set server mail_domain = never
set server node_check_rate = 600
create queue batch queue_type = execution
set queue batch enabled = true
set queue batch started = true
set queue batch resources_default.nodes = 1
set server default_queue = batch
"""


class Torque(Cluster):
    name = "torque"
    CANCEL = "qdel"
    WALLTIME = 40

    def __init__(self, folder, count=2):
        prefix = installation("Torque", "pbs_mom")
        self.path = f"{prefix}/bin:{prefix}/sbin:{self.path}"
        super().__init__(folder, count)

    def start(self):
        server = "server_priv/jobs server_priv/queues server_priv/arrays server_priv/accounting"
        server += " server_priv/acl_svr server_priv/acl_hosts server_priv/acl_users"
        server += " server_priv/acl_groups server_priv/node_usage server_priv/bad_job_state"
        for node in self.addresses:
            script = f"""
                mkdir {SPOOL}; cd {SPOOL}
                mkdir -p aux mom_priv/jobs mom_logs server_logs sched_priv sched_logs job_logs
                mkdir -p {server} server_priv/credentials server_priv/disallowed_types
                mkdir -m 1777 spool undelivered checkpoint
                echo {HEAD} >server_name
                echo PATH={self.path} >pbs_environment
                printf '$usecp *:/home /home\\n$check_poll_time 2\\n' >mom_priv/config
                printf '$status_update_time 3\\n' >>mom_priv/config
            """
            self.shell(script, node)
            self.daemon(node, "trqauthd", "-F")
        self.daemon(HEAD, "pbs_server", "-F", "-f", "-t", "create")
        wait_for(lambda: not self._qmgr("list server", check=False).returncode, 30, self.queue)
        self._qmgr(_SETUP + "".join(f"create node {node} np=2\n" for node in self.nodes))
        self.shell(f"cd {SPOOL}/sched_priv; touch sched_config holidays resource_group")
        self.daemon(HEAD, "pbs_sched")
        for node in self.nodes:
            self.daemon(node, "pbs_mom", "-F")
        self.await_idle()

    def _qmgr(self, text, check=True):
        return self.run("qmgr", "-a", stdin=f"{text}\n", root=True, check=check)

    def await_idle(self):
        def is_idle():
            text = self.run("pbsnodes").stdout
            counts = (text.count(each) for each in (" state = free", "status = ", "\n     jobs = "))
            return tuple(counts) == (len(self.nodes), len(self.nodes), 0)

        wait_for(is_idle, 60, self.queue)

    def queue(self):
        logs = f"tail -qn 4 {SPOOL}/[ms]*_logs/* 2>&1 || true"
        text = self.shell(
            f"qstat -t || true; pbsnodes -l all || true; {logs}; tail -n 3 /srv/logs/*"
        )
        return text + "".join(self.shell(logs, node) for node in self.nodes)

    def status(self, job):
        """Of an array, the one furthest from 0. A job that never ran counts as failed."""
        text = self.run("qstat", "-f", "-t", job).stdout
        if set(re.findall(r"job_state = (\w)", text)) != {"C"}:
            return None
        return max(map(int, re.findall(r"exit_status = (-?\d+)", text)), key=abs, default=1)

    def cancel_all(self):
        self.run("qdel", "all", check=False)

    def use_up_time(self, job):
        """Returns when a job that asked for WALLTIME has had it."""
        started = re.search(r"start_time = (.*)", self.run("qstat", "-f", job).stdout)[1]
        end = int(self.run("date", "-d", started, "+%s").stdout) + self.WALLTIME
        time.sleep(max(end - time.time(), 0))

    def hooks(self, verb):
        """Runs `osvhpc hook install` or `uninstall` on every node."""
        for node in self.nodes:
            self.shell(f"osvhpc hook {verb} torque", node)

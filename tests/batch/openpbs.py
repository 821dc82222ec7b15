"""A real OpenPBS on the test cluster."""

import re
import time

from tests.batch.cluster import HEAD, Cluster, installation, wait_for

SPOOL = "/var/spool/pbs"
_SETUP = """\
set server scheduler_iteration = 2
set server job_history_enable = true
set server flatuid = true
set server mailer = /bin/true
"""
_FOLDERS = (
    "aux comm_logs mom_logs sched_logs server_logs sched_priv mom_priv/jobs mom_priv/hooks/tmp "
    "server_priv/accounting server_priv/jobs server_priv/users server_priv/hooks/tmp"
)


class OpenPbs(Cluster):
    name = "openpbs"
    CANCEL = "qdel"
    WALLTIME = 40

    def __init__(self, folder, count=2):
        self.prefix = installation("OpenPBS", "pbs_comm")
        self.path = f"{self.prefix}/bin:{self.prefix}/sbin:{self.path}"
        super().__init__(folder, count)

    def files(self):
        config = f"PBS_EXEC={self.prefix}\nPBS_HOME={SPOOL}\nPBS_SERVER={HEAD}\n"
        return {"pbs.conf": f"{config}PBS_START_SERVER=1\nPBS_START_MOM=0\nPBS_SCP=/bin/false\n"}

    def start(self):
        for node in self.addresses:
            script = f"""
                mkdir {SPOOL}; cd {SPOOL}; mkdir -p {_FOLDERS}
                mkdir -m 1777 spool undelivered; mkdir -m 700 checkpoint
                echo PATH={self.path} >pbs_environment
                printf '$clienthost {HEAD}\\n$usecp *:/home /home\\n' >mom_priv/config
                printf '$min_check_poll 1\\n$max_check_poll 2\\n' >>mom_priv/config
            """
            self.shell(script, node)
        self.shell(f"""
            cd {SPOOL}/sched_priv
            for name in sched_config holidays resource_group; do
                cp {self.prefix}/etc/pbs_$name $name
            done
            cp {self.prefix}/etc/pbs_dedicated dedicated_time
            mkdir -m 1777 /run/postgresql
            pbs_comm; {self.prefix}/libexec/pbs_habitat; pbs_sched; pbs_server
        """)
        wait_for(lambda: not self._qmgr("list server", check=False).returncode, 60, self.queue)
        for node in self.nodes:
            self.daemon(node, "pbs_mom", "-N")
        nodes = [f"create node {node} resources_available.ncpus=2\n" for node in self.nodes]
        self._qmgr(_SETUP + "".join(nodes))
        self.await_idle()

    def _qmgr(self, text, check=True):
        return self.run("qmgr", "-a", stdin=f"{text}\n", root=True, check=check)

    def await_idle(self):
        def is_idle():
            text = self.run("pbsnodes", "-a").stdout
            return (text.count(" state = free"), " jobs = " in text) == (len(self.nodes), False)

        wait_for(is_idle, 60, self.queue)

    def queue(self):
        logs = f"tail -qn 6 {SPOOL}/[ms]*_logs/* 2>&1 || true"
        text = self.shell(f"qstat -xts || true; pbsnodes -l || true; {logs}; tail /srv/logs/* || :")
        return text + "".join(self.shell(logs, node) for node in self.nodes)

    def status(self, job):
        """Of an array, the one furthest from 0. A job that never ran counts as failed."""
        text = self.run("qstat", "-xft", job).stdout
        if set(re.findall(r"job_state = (\w)", text)) - {"X"} != {"F"}:
            return None
        return max(map(int, re.findall(r"Exit_status = (-?\d+)", text)), key=abs, default=1)

    def cancel_all(self):
        if jobs := self.run("qselect").stdout.split():
            self.run("qdel", *jobs, check=False)

    def use_up_time(self, job):
        """Returns when a job that asked for WALLTIME has had it."""
        started = re.search(r" stime = (.*)", self.run("qstat", "-xf", job).stdout)[1]
        end = int(self.run("date", "-d", started, "+%s").stdout) + self.WALLTIME
        time.sleep(max(end - time.time(), 0))

    def hooks(self, verb):
        """Runs `osvhpc hook install` or `uninstall`, and waits for the server to tell the nodes."""
        self.shell(f"osvhpc hook {verb} openpbs")
        look = f"grep -ls execjob_begin {SPOOL}/mom_priv/hooks/osvhpc.HK || true"
        look += f"; ls {SPOOL}/mom_priv/hooks | grep osvhpc.PY || true"
        wanted = [2 * (verb == "install")] * len(self.nodes)
        wait_for(lambda: [len(self.shell(look, n).split()) for n in self.nodes] == wanted, 90)
